"""One prompt's way through the fleet: lease a worker, relay its reply, and go elsewhere if it fails."""

from warmroute.errors import Fault, RequestError
from warmroute.fleet.exchange import Events
from warmroute.fleet.failures import FailureKind, WorkerError
from warmroute.fleet.worker import Worker
from warmroute.gateway.continuation import Received, obstacle
from warmroute.gateway.delivery import Delivery
from warmroute.gateway.order import Order
from warmroute.gateway.passage import Passage
from warmroute.gateway.record import Failure
from warmroute.gateway.visit import Visit
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import Prompt, PromptMode
from warmroute.routing.scheduler import Lease

_MAX_BROKEN_WORKERS = 2  # a request that two workers fail on may be what breaks them


class Generation:
    """Without a delivery the worker is asked for a whole reply, which is left in `body`."""

    lease: Lease

    def __init__(self, visit: Visit, order: Order, position: int, delivery: Delivery | None) -> None:
        self.body = b""
        self.has_run = False
        self.output_tokens = 0  # by events, until the usage comes
        self._visit = visit
        self._order = order
        self._passage = delivery and Passage(delivery, order, position)
        self._position = position
        self._prompt = self._original = order.prompts[position]
        self._failures: dict[str, WorkerError] = {}
        self._is_answering = False

    async def run(self) -> Usage:
        while True:
            self.lease = await self._acquire()
            try:
                usage = await self._attempt()
            except WorkerError as error:
                self._recover(error)
            else:
                return self._conclude(usage)

    @property
    def _generated_tokens(self) -> int:
        """Tokens of the reply that earlier workers made, which are now part of the prompt."""
        return len(self._prompt.ids) - len(self._original.ids)

    async def _acquire(self) -> Lease:
        order, pool = self._order, self._order.pool
        only = pool.suspects.workers_for(order.request, self._original, self._visit.now_s())
        max_tokens, _ = order.token_cap(self._prompt, self._generated_tokens)
        try:
            return await pool.acquire(order.job(self._prompt, max_tokens, set(self._failures), only))
        except RequestError as error:
            if error.fault is not Fault.UNAVAILABLE:
                raise
            raise self._why_no_worker(is_suspect=only is not None) from None

    async def _attempt(self) -> WorkerUsage:
        order, lease = self._order, self.lease
        usage, self._is_answering = None, False
        try:
            if self._position == 0:
                self._visit.note_placement(lease, self._original)
            worker = order.pool.fleet.workers.get(lease.target.worker)
            if worker is None:
                raise WorkerError(FailureKind.UNREACHABLE, "has left the fleet")
            usage = await self._exchange(worker)
            return usage
        finally:
            ran = self._is_answering or usage is not None
            self.has_run |= ran
            # A request for the prompt's logprobs does not read the cache, so its count says nothing of it.
            is_telling = not (order.request.unstreamable or order.request.options.get("echo"))
            order.pool.release(
                lease,
                ran=ran,
                output_tokens=(usage and usage.completion_tokens) or 0,
                cached_tokens=usage.cached_tokens if usage and is_telling else None,
            )

    async def _exchange(self, worker: Worker) -> WorkerUsage:
        order, prompt = self._order, self._prompt
        max_tokens, _ = order.token_cap(prompt, self._generated_tokens)
        body = order.worker_body(prompt, worker.model_name, max_tokens, self._generated_tokens)
        on_events = self._on_events if self._passage else None
        exchange = order.pool.exchange(worker, order.request.choice_count, on_events)
        try:
            usage = await exchange.run(order.request.route, self._worker_headers(), body)
            if prompt.mode is PromptMode.IDS and usage.prompt_tokens != len(prompt.ids):
                reason = f"executed {usage.prompt_tokens} prompt tokens where it was sent {len(prompt.ids)}"
                raise WorkerError(FailureKind.WRONG_PROMPT, reason)
        except WorkerError as error:
            if error.kind in (FailureKind.OTHER_VERSION, FailureKind.WRONG_PROMPT):
                worker.note_mismatch(f"it {error.reason}")
            elif error.kind is not FailureKind.BUSY and not exchange.was_aborted:
                worker.note_failure(error.reason)
            raise
        worker.note_success()
        self.body = exchange.body
        return usage

    def _worker_headers(self) -> dict[str, str]:
        visit, rank = self._visit, self.lease.target.rank
        headers = {
            "x-request-id": f"{visit.reply_id}-{self._position}" if self._position else visit.reply_id,
            "x-warmroute-render-version": self._order.pool.renderer.render_version,
            **visit.trace_headers,
        }
        if rank is not None:
            headers["x-data-parallel-rank"] = str(rank)
        return headers

    def _on_events(self, events: Events) -> None:
        if not self._is_answering:
            self._is_answering = True
            self._order.pool.first_token(self.lease)
            self._visit.note_first_token()
        self.output_tokens += len(events)
        assert self._passage is not None
        self._passage.add(events)

    def _recover(self, error: WorkerError) -> None:
        """Make ready for another worker, or raise what the client is told."""
        url, order = self.lease.target.worker, self._order
        self._failures[url] = error
        self._visit.record.failures.append(Failure(url, error.kind.value, error.reason))
        broken = frozenset(url for url, each in self._failures.items() if each.kind is FailureKind.BROKEN)
        if len(broken) >= _MAX_BROKEN_WORKERS:
            order.pool.suspects.confine(order.request, self._original, broken, self._visit.now_s())
            raise self._failed("It is not tried on more workers, in case it is what breaks them.")
        if self._passage and (received := self._passage.rewind()):
            self._prompt = self._resumed_prompt(received, error)
            self._passage.resume()
            self._visit.record.continuations += 1

    def _resumed_prompt(self, received: Received, error: WorkerError) -> Prompt:
        order = self._order
        why_not = obstacle(order, received)
        if error.kind is FailureKind.WRONG_PROMPT:
            why_not = "what was sent so far answers another prompt"
        if why_not is None:
            reasoning, content = "".join(received.reasoning), "".join(received.content)
            prompt = order.pool.renderer.resume(order.conversation, self._original, reasoning, content)
            if prompt and order.has_room(prompt, len(prompt.ids) - len(self._original.ids)):
                return prompt
            why_not = "it has no tokens left" if prompt else "its prompt cannot be extended exactly"
        raise self._failed(f"The stream cannot go on elsewhere, because {why_not}.")

    def _conclude(self, usage: WorkerUsage) -> Usage:
        if self._passage:
            self._passage.flush()
        for url, error in self._failures.items():
            worker = self._order.pool.fleet.workers.get(url)
            if worker and error.kind in (FailureKind.BROKEN, FailureKind.UNREACHABLE):
                worker.note_served_elsewhere()
        billed = self._billed(usage)
        self.output_tokens = billed.completion_tokens
        return billed

    def _billed(self, usage: WorkerUsage) -> Usage:
        is_ours = self._original.mode is PromptMode.IDS
        prompt_tokens = self._original.billed_tokens(None if is_ours else usage.prompt_tokens)
        details = None if self._generated_tokens else usage.completion_tokens_details
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=self._generated_tokens + (usage.completion_tokens or 0),
            cached_tokens=None if usage.cached_tokens is None else min(usage.cached_tokens, prompt_tokens),
            reasoning_tokens=details.reasoning_tokens if details else None,
        )

    def _why_no_worker(self, *, is_suspect: bool) -> RequestError:
        fleet, kinds = self._order.pool.fleet, {error.kind for error in self._failures.values()}
        if FailureKind.BUSY in kinds:
            return RequestError("Every worker is full.", Fault.OVERLOADED, retry_after_s=2)
        if FailureKind.BROKEN in kinds:
            return self._failed("No other worker can take the request.")
        if not fleet.ready:
            return fleet.refusal()
        if kinds:
            return self._failed("No other worker can take the request.", Fault.UNAVAILABLE)
        if is_suspect:
            message = "Two workers have just failed on this very request, and it is kept from the others."
            return RequestError(message, Fault.UNAVAILABLE, retry_after_s=30)
        return RequestError("No worker that has this adapter can take traffic.", Fault.UNAVAILABLE)

    def _failed(self, consequence: str, fault: Fault = Fault.WORKER_FAILED) -> RequestError:
        causes = " ".join(f"Worker {url} failed: {error.reason}." for url, error in self._failures.items())
        return RequestError(f"{causes} {consequence}", fault)
