"""One rank of one worker as the scheduler sees it: the work that is on it, its memory and its speeds.

A worker reports its load only about once a second, which is too late to place a burst. So the scheduler
keeps its own account. Each request is a `Charge`, which goes through these steps:

    reserve ──> begin_prefill ──> note_first_token ──> discharge
    takes slots   joins the prompts   leaves them, and       frees its slots, and leaves
    and memory    being computed      shows prefill speed    its prompt cached

`charge` takes the first two steps at once. They are apart only when another worker computes the prompt.

Requests come from three places. Ours are charged as they are sent. Those of other replicas arrive in their
reports, and are charged in the same way. *Foreign* requests, from clients that bypass the routers, show only
as the part of the worker's report that our account does not explain.

An engine computes prompts one after another, and decodes all replies together. So the wait for a first token
is the sum of the prefill ahead (`backlog_s`), plus any wait for a slot or for memory (`room_wait_s`).
"""

from math import inf
from typing import Protocol

from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.estimates.lineage import PrefixPath
from warmroute.routing.estimates.memory import KvMemory
from warmroute.routing.estimates.slots import Slots
from warmroute.routing.estimates.speeds import DECODE_DOUBLING_TOKENS, FleetSpeeds, Speed
from warmroute.routing.job import Charge, Job

# A worker's report of its load counts for this long. With less, a late scrape would hide foreign requests.
_REPORT_TTL_S = 5.0
# An engine computes fewer prompt tokens than this in one step, so there is no order to choose among them.
STEP_TOKENS = 4096


class _Demand(Protocol):
    job: Job
    arrived_at: float
    prefix_path: PrefixPath
    output_tokens: float


class Target:
    def __init__(self, worker: str, rank: int | None, index: CacheIndex, fleet: FleetSpeeds) -> None:
        self.worker = worker
        self.rank = rank
        self.index = index
        # Set by the fleet, from the worker's health and from what it says of itself.
        self.available = True
        self.draining = False
        self.doubted = False
        self.capabilities = Capabilities()
        self.described = False  # whether `capabilities` come from the worker
        # Set by the scheduler as it places requests.
        self.inflight = 0  # from this router
        self.peer_inflight = 0  # from its replicas
        self.borrowers: set[Charge] = set()  # pulls from this target that have no first token yet
        self.cooldown_until = -inf  # after a move from it failed or came late, it is no source of KV
        self.ahead_tokens = 0  # the length of the prompt that it is computing ahead, if any
        # A fading count of the new conversations placed here. `placed_at` numbers the last among the whole
        # fleet's.
        self.placements = 0.0
        self.placed_at = 0
        # The account of all routers' requests, kept by the steps of a charge.
        self.sequences = 0
        self.context_tokens = 0
        self.prefilling = 0
        self.prefill_backlog_tokens = 0
        self.prefill_work = 0.0
        self.incoming: list[Charge] = []  # whose KV is on its way from another worker
        self.transfers_end_at = -inf
        self.overflow: dict[int, int] = {}  # by priority, our unstarted requests for which it had no room
        self.memory = KvMemory(_retained_tokens(index))
        self.slots = Slots()
        self.prefill = Speed(fleet.prefill)
        self.decode = Speed(fleet.decode)
        # From the worker's own reports, by `note_report`.
        self.foreign_requests = 0
        self.foreign_waiting = 0
        self.foreign_tokens = 0
        self.backed_up = False  # requests wait in its own queue
        # From the index, by `refresh`.
        self.gpu_tokens = index.gpu_capacity_tokens
        self.has_unknown_blocks = False  # its cache may hold prompts that we never saw
        self._fleet = fleet
        self._prefills: dict[Charge, None] = {}
        self._sent_tokens = 0
        self._progress_at = 0.0
        self._ready_at = 0.0  # when the first of its prompts had its KV
        self._prefill_clock_s = 0.0
        self._reported_at = 0.0
        self._was_waiting = False
        self._peak_sequences = 0
        self._peak_held_tokens = 0
        self._peak_ahead_tokens = 0

    @property
    def learnt_prefill_tokens_per_s(self) -> float | None:
        """At the start of a prompt. None until the fleet has answered a request."""
        return 1 / self.prefill.unit_s if self._fleet.prefill.samples else None

    @property
    def lent(self) -> int:
        """How many pulls from this target are under way."""
        return len(self.borrowers)

    def is_trusted(self, now: float) -> bool:
        """Whether it may be named as the source of another worker's KV."""
        return (self.available or self.draining) and not self.doubted and now >= self.cooldown_until

    def backlog_s(self, now: float) -> float:
        """The time until the prompts sent here are computed. Once they are overdue, it grows again."""
        unit_s = self.prefill.unit_s
        foreign_s = self.foreign_waiting * self._fleet.prefill.mean_work * unit_s
        if not self.prefilling:
            return foreign_s
        done_s = (
            now - self._progress_at if self._progress_at >= self._ready_at else max(now - self._ready_at, 0.0)
        )
        return foreign_s + abs(self.prefill_work * unit_s - done_s)

    def checkpoint_tokens(self, demand: _Demand, cached_tokens: int) -> int:
        """The memory that the job's checkpoints would take here, which is none for a plain model."""
        layout, job = self.index.layout, demand.job
        if not layout.other_groups:
            return 0
        return layout.checkpoint_tokens(cached_tokens, job.prefix.token_count, int(demand.output_tokens))

    def shortfall_tokens(self, demand: _Demand) -> int:
        """The memory that running requests must free before the job fits."""
        memory, job = self.memory, demand.job
        needed = job.prefix.token_count + int(demand.output_tokens) * job.choice_count
        needed += self.checkpoint_tokens(demand, 0)
        shortfall = needed + memory.held_tokens + self.foreign_tokens - self.gpu_tokens
        return max(shortfall - memory.held_part(demand.prefix_path.tip), 0) if shortfall > 0 else 0

    def room_wait_s(self, demand: _Demand, lifetime_s: float, now: float) -> float:
        """The time until the job has a slot and memory, if a request runs for `lifetime_s`."""
        wait_s = 0.0
        if shortfall := self.shortfall_tokens(demand):
            wait_s = lifetime_s * (1 + 8 * shortfall / self.gpu_tokens)
        if self.sequences >= self.slots.sure and not self.has_slot(demand.job, now):
            # Replies may be far longer than usual, so a job that has waited long expects to wait longer.
            wait_s += lifetime_s / self.slots.size + now - demand.arrived_at
        return wait_s

    def has_slot(self, job: Job, now: float) -> bool:
        slots = self.slots
        if self.sequences < slots.sure:
            return True
        limit = slots.limit(now)
        if slots.probed and job.streams:
            limit = min(limit, slots.probe_limit)
        # As in the engine, a request starts with its first choice.
        return self.sequences < limit

    def evicted_tokens(self, new_tokens: int) -> int:
        """How many cached tokens would be pushed out of the last tier by computing `new_tokens`."""
        memory = self.memory
        blank = memory.capacity_tokens - memory.held_tokens - self.foreign_tokens - memory.idle_tokens
        return new_tokens if blank <= 0 else new_tokens - blank if new_tokens > blank else 0

    def awaited_s(self, job: Job, now: float) -> float | None:
        """If KV that the job needs is already on its way for another job, the time until it has come."""
        keys = job.prefix.keys(self.index.block_tokens)
        for charge in self.incoming:
            assert charge.transfer is not None
            block = charge.transfer.middle_block
            if block < len(keys) and keys[block] == charge.transfer.middle_key:
                return abs(charge.dispatched_at + charge.expected_s - now)
        return None

    def charge(self, charge: Charge, block_tokens: int) -> None:
        self.reserve(charge, block_tokens)
        self.begin_prefill(charge)

    def reserve(self, charge: Charge, block_tokens: int) -> None:
        """Takes the request's slots and memory."""
        self.sequences += charge.choice_count
        self.context_tokens += charge.prompt_tokens * charge.choice_count
        self.memory.hold(charge.prefix_path.tip, block_tokens, charge.extra_tokens, charge.checkpoint_tokens)
        if self.sequences > self._peak_sequences:
            self._peak_sequences = self.sequences
        if self.memory.held_tokens > self._peak_held_tokens:
            self._peak_held_tokens = self.memory.held_tokens
        if (transfer := charge.transfer) is not None and transfer.middle_key is not None:
            self.incoming.append(charge)
            self._sent_tokens += transfer.tokens

    def begin_prefill(self, charge: Charge) -> None:
        """Enters a request that is sent at its `dispatched_at`."""
        now = ready_at = charge.dispatched_at
        if (transfer := charge.transfer) is not None:
            ready_at = self.transfers_end_at = max(self.transfers_end_at, now) + transfer.seconds
        if not self.prefilling:
            self._progress_at, self._ready_at = now, ready_at
        if transfer is not None or not charge.streams or self.slots.probed:
            start_s = max(self.backlog_s(now), ready_at - now)
            charge.expected_s = start_s + charge.work * self.prefill.unit_s
            charge.place = self.sequences
        self._prefills[charge] = None
        self._sent_tokens += charge.new_tokens + charge.checkpoint_tokens
        self.prefilling += 1
        self.prefill_backlog_tokens += charge.new_tokens
        self.prefill_work += charge.work

    def note_piece(self, prompt_tokens: int, new_tokens: int) -> None:
        """Work done ahead is no load, but it must not pass for another sender's in the worker's report."""
        self.ahead_tokens = prompt_tokens
        self._peak_ahead_tokens = max(self._peak_ahead_tokens, prompt_tokens)
        self._sent_tokens += new_tokens

    def note_overflow(self, charge: Charge, priority: int) -> None:
        charge.overflow_class = priority
        self.overflow[priority] = self.overflow.get(priority, 0) + 1

    def end_prefill(self, charge: Charge) -> None:
        if (priority := charge.overflow_class) is not None:
            charge.overflow_class = None
            if left := self.overflow.pop(priority) - 1:
                self.overflow[priority] = left
        if self.incoming and charge in self.incoming:
            self.incoming.remove(charge)
        if charge in self._prefills:
            del self._prefills[charge]
            self.prefilling -= 1
            self.prefill_backlog_tokens -= charge.new_tokens
            if self.prefilling:
                self.prefill_work -= charge.work
            else:
                self.prefill_work, self.transfers_end_at = 0.0, -inf

    def note_first_token(self, charge: Charge, now: float) -> None:
        sent_at, transfer = charge.dispatched_at, charge.transfer
        # Prompts are computed one after another, so this one had the time since the last first token.
        elapsed_s = max(now - max(self._progress_at, sent_at), 0.0)
        if charge.timed and transfer is None:
            self.prefill.observe(charge.work, elapsed_s)
        else:
            computing_s = charge.work * self.prefill.unit_s
            if transfer is not None and charge.timed and self.prefilling == 1:
                transfer.measured_s = now - sent_at - computing_s - transfer.other_parts_s
            elapsed_s = min(elapsed_s, computing_s)
        if self.slots.probed and charge.streams:
            self.slots.note_start(charge.place, sent_at, charge.expected_s, now)
        self._progress_at = now
        self._prefill_clock_s += elapsed_s
        if self.capabilities.role != "prefill":
            self._fleet.note_prefill(elapsed_s, now)
        self.end_prefill(charge)
        charge.first_token_at = now
        charge.prefill_clock_s = self._prefill_clock_s
        charge.context_tokens = self.context_tokens

    def discharge(
        self, charge: Charge, now: float, *, ran: bool, output_tokens: int, turn_ended: bool
    ) -> None:
        if charge.first_token_at is None:
            self.end_prefill(charge)
        elif ran and output_tokens and charge.streams:
            self._learn_decode(charge, now - charge.first_token_at, output_tokens // charge.choice_count)
        if self.slots.probed:
            self._note_free_slot(now)
        self._sent_tokens += output_tokens
        self.sequences -= charge.choice_count
        self.context_tokens -= charge.prompt_tokens * charge.choice_count
        self.memory.release(
            charge.prefix_path.tip, charge.extra_tokens, now, cached=ran, turn_ended=turn_ended
        )

    def note_report(self, now: float, running: int, waiting: int, kv_usage: float) -> None:
        """A report is a little old, so only the load beyond our own peak since the last one is foreign."""
        own_requests = self._peak_sequences + bool(self._peak_ahead_tokens)
        self.foreign_requests = max(running + waiting - own_requests, 0)
        self.foreign_waiting = min(waiting, self.foreign_requests)
        if self.foreign_requests:
            self._sent_tokens = 0
        unexplained = int(min(kv_usage, 1.0) * self.gpu_tokens) - self._peak_held_tokens
        self.foreign_tokens = max(unexplained - self._peak_ahead_tokens, 0) if running else 0
        self.backed_up = self._was_waiting and waiting > 0
        self._was_waiting = waiting > 0
        if self.slots.probed:
            # Requests also wait for prompts ahead of them, and for memory.
            is_full = self.backed_up and self.prefill_backlog_tokens < STEP_TOKENS and kv_usage < 0.5
            self.slots.note_report(running, is_full, now)
        self._peak_sequences = self.sequences
        self._peak_held_tokens = self.memory.held_tokens
        self._peak_ahead_tokens = self.ahead_tokens
        self._reported_at = now

    def refresh(self, now: float) -> None:
        """Catches up with the index, drops a stale report, and ends the prefill of unstreamed requests."""
        index = self.index
        self.gpu_tokens = index.gpu_capacity_tokens
        self.memory.capacity_tokens = _retained_tokens(index) if index.has_tiers else self.gpu_tokens
        gpu_tokens = index.gpu_tokens
        tier_tokens = max(index.cpu_tier_tokens, index.disk_tier_tokens) if index.has_tiers else 0
        self.has_unknown_blocks = max(gpu_tokens, tier_tokens) > self._sent_tokens
        self.memory.limit_idle(gpu_tokens + tier_tokens)
        if now - self._reported_at > _REPORT_TTL_S:
            self.note_report(now, 0, 0, 0.0)
        for charge in [each for each in self._prefills if not each.streams]:
            if now >= charge.dispatched_at + charge.expected_s:
                self.note_first_token(charge, now)

    def _note_free_slot(self, now: float) -> None:
        self.slots.note_freed(now)
        for each in self._prefills:
            if each.streams and self.slots.note_unstarted(
                each.place, each.dispatched_at, each.expected_s, now
            ):
                each.timed = False

    def _learn_decode(self, charge: Charge, elapsed_s: float, output_tokens: int) -> None:
        self._fleet.observe_reply(charge.prompt_tokens, output_tokens)
        if output_tokens > 1:
            stalled_s = self._prefill_clock_s - charge.prefill_clock_s
            context_tokens = (charge.context_tokens + self.context_tokens) / 2
            work = (output_tokens - 1) * (1 + context_tokens / DECODE_DOUBLING_TOKENS)
            self.decode.observe(work, max(elapsed_s - stalled_s, elapsed_s / 4))


def _retained_tokens(index: CacheIndex) -> int:
    """How much the worker keeps before it loses a prompt for good. A disk tier never evicts."""
    return max(index.gpu_capacity_tokens + index.disk_tier_tokens, index.cpu_tier_capacity_tokens)
