"""One model that has workers: its renderer, its fleet, and the event loop's side of its scheduler."""

import asyncio
import time

from warmroute.cluster.replication import Replication
from warmroute.errors import LongWaitError, RequestError
from warmroute.fleet.client.connection import ConnectionPool
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.exchange import Exchange
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.reply_reader import OnEvents
from warmroute.fleet.worker import Worker
from warmroute.gateway.capture import Capture
from warmroute.gateway.models.foresight import Foresight
from warmroute.gateway.models.quarantine import Quarantine
from warmroute.gateway.models.stream_pace import StreamPace
from warmroute.prompt.renderer import Renderer
from warmroute.request import Prompt, PromptMode
from warmroute.routing.cache.keys import ANY_MODEL, KeyCache, TokenPrefix, root_key
from warmroute.routing.job import Job
from warmroute.routing.lease import Lease
from warmroute.routing.misses import MissAnalyst
from warmroute.routing.scheduler import POLL_INTERVAL_S, Scheduler
from warmroute.settings import ModelSettings

_STALLS_TO_LOSE_A_REPLY = 20  # one silent reply is given up after this many times `stall_timeout_s`


class Pool:
    def __init__(
        self,
        settings: ModelSettings,
        renderer: Renderer,
        replication: Replication,
        capture: Capture | None,
    ) -> None:
        self.settings = settings
        self.capture = capture
        self.name = settings.served_name
        self.renderer = renderer
        self.keys = KeyCache()
        self.misses = MissAnalyst()
        self.quarantine = Quarantine()
        self.pace = StreamPace()
        self.scheduler = Scheduler(
            policy=settings.policy,
            max_wait_s=settings.max_queue_wait_s,
            max_queue_length=settings.max_queue_length,
            prefill_split=settings.prefill_split,
            prefill_ahead=settings.prefill_ahead,
        )
        self.foresight = Foresight(self)
        self.fleet = Fleet(settings, renderer, self.scheduler, self._fleet_changed)
        self._replication = replication
        self._connections: dict[str, ConnectionPool] = {}
        self._poll_timer: asyncio.TimerHandle | None = None
        self._is_poll_due = False

    @property
    def context_tokens(self) -> int | None:
        return self.fleet.context_tokens or self.renderer.checkpoint.context_tokens

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.queue_length and not any(
            target.inflight for target in self.scheduler.targets
        )

    async def start(self) -> None:
        await self.fleet.start()
        self._replication.attach(self.name, self.scheduler, self.fleet, self.poll)

    def reconfigure(self, settings: ModelSettings) -> None:
        if settings.served_name != self.name:
            self._replication.rename(self.name, settings.served_name)
        self.settings, self.name = settings, settings.served_name
        self.fleet.reconfigure(settings)
        self.scheduler.prefill_split = settings.prefill_split
        self.scheduler.prefill_ahead = settings.prefill_ahead
        self.scheduler.policy = settings.policy
        self._set_longest_wait()
        self.scheduler.max_queue_length = settings.max_queue_length

    async def close(self) -> None:
        self.foresight.close()
        await self.fleet.close()
        self._close_connections(keep=set())

    def prefix(self, prompt: Prompt, adapter: str | None, salt: str | None) -> TokenPrefix:
        """The prompt as routing knows it, with its blocks hashed. A thread may call it."""
        root = root_key(ANY_MODEL, adapter, salt)
        prefix = self.keys.prefix(root, prompt.ids, exact=prompt.mode is PromptMode.IDS)
        for target in self.scheduler.targets[:1]:
            target.index.keys(prefix)
        return prefix

    def workers_with(self, adapter: str | None, among: frozenset[str] | None) -> frozenset[str] | None:
        """The workers in `among` that have the adapter. None stands for all workers."""
        if adapter is None:
            return among
        holders = self.fleet.adapters.holders(adapter)
        return holders if among is None else holders & among

    def worker_of(self, lease: Lease) -> Worker:
        worker = self.fleet.workers.get(lease.target.worker)
        if worker is None:
            raise WorkerError(FailureKind.UNREACHABLE, "has left the fleet")
        return worker

    def exchange(self, worker: Worker, choice_count: int, on_events: OnEvents | None) -> Exchange:
        if worker.url not in self._connections:
            self._connections[worker.url] = ConnectionPool(worker.address)
        timeout_s = _STALLS_TO_LOSE_A_REPLY * self.settings.stall_timeout_s
        return Exchange(worker, self._connections[worker.url], choice_count, on_events, timeout_s)

    async def acquire(self, job: Job, patience_s: float) -> Lease:
        """Raises LongWaitError at once if the job is expected to wait for longer than `patience_s`."""
        if (lease := self.scheduler.submit(job, time.monotonic())) is None:
            if self.scheduler.expected_wait_s(job) > patience_s:
                self.scheduler.withdraw(job)
                raise LongWaitError
            lease = await self._wait(job)
        self._replication.changed()
        return lease

    def first_token(self, lease: Lease) -> None:
        self.scheduler.first_token(lease, time.monotonic())
        self._load_fell()

    def prefilled(self, lease: Lease, cached_tokens: int | None) -> None:
        self.scheduler.prefilled(lease, time.monotonic(), cached_tokens)
        self._load_fell()

    def drop_move(self, lease: Lease) -> None:
        self.scheduler.drop_move(lease, time.monotonic(), failed=True)
        self._load_fell()

    def release(
        self,
        lease: Lease,
        *,
        ran: bool,
        output_tokens: int = 0,
        cached_tokens: int | None = None,
        finish_reason: str | None = None,
    ) -> None:
        self.scheduler.release(
            lease,
            time.monotonic(),
            ran=ran,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            finish_reason=finish_reason,
        )
        self._load_fell()

    def poll(self) -> None:
        """Hand out what the scheduler has decided for the jobs that wait, and then the work to do ahead."""
        self._is_poll_due = False
        for job, decision in self.scheduler.poll(time.monotonic()):
            if not job.owner.cancelled():
                job.owner.set_result(decision)
            elif not isinstance(decision, RequestError):
                self.release(decision, ran=False)
        self._poll_later()
        self.foresight.send_pieces()

    async def _wait(self, job: Job) -> Lease:
        decided: asyncio.Future[Lease | RequestError] = asyncio.Future()
        job.owner = decided
        self._poll_later()
        try:
            decision = await decided
        except asyncio.CancelledError:
            if decided.cancelled():
                self.scheduler.withdraw(job)
            elif isinstance(unused := decided.result(), Lease):
                self.release(unused, ran=False)
            raise
        if isinstance(decision, RequestError):
            raise decision
        return decision

    def _load_fell(self) -> None:
        """Schedules one poll for all the requests that end in this pass of the event loop."""
        self._replication.changed()
        if (self.scheduler.queue_length or self.scheduler.ahead.has_work) and not self._is_poll_due:
            self._is_poll_due = True
            asyncio.get_running_loop().call_soon(self.poll)

    def _poll_later(self) -> None:
        if self._poll_timer is None and self.scheduler.queue_length:
            self._poll_timer = asyncio.get_running_loop().call_later(POLL_INTERVAL_S, self._poll_on_time)

    def _poll_on_time(self) -> None:
        self._poll_timer = None
        self.poll()

    def _fleet_changed(self) -> None:
        self._close_connections(keep=set(self.fleet.workers))
        self.quarantine.forget_departed(self.fleet.workers.keys())
        self.pace.forget_departed(self.fleet.workers.keys())
        self._set_longest_wait()
        self.poll()

    def _set_longest_wait(self) -> None:
        """Nothing waits here while all workers are paused, since that could deadlock a trainer."""
        is_paused = self.fleet.ready and not self.fleet.has_unpaused_worker
        self.scheduler.max_wait_s = 0.0 if is_paused else self.settings.max_queue_wait_s

    def _close_connections(self, keep: set[str]) -> None:
        for url in self._connections.keys() - keep:
            self._connections.pop(url).close()
