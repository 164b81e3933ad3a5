"""One (worker, rank) as the scheduler sees it: a ledger of the work on it, and its speeds."""

from typing import Protocol

from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.estimates.lineage import PrefixPath
from warmroute.routing.estimates.memory import Memory
from warmroute.routing.estimates.speeds import DECODE_DOUBLING_TOKENS, FleetSpeeds, Speed
from warmroute.routing.job import Charge, Job

_REPORT_TTL_S = 5.0


class _Demand(Protocol):
    job: Job
    visit: PrefixPath
    output_tokens: float


class Target:
    def __init__(self, worker: str, rank: int | None, index: CacheIndex, fleet: FleetSpeeds) -> None:
        self.worker = worker
        self.rank = rank
        self.index = index
        self.available = True
        self.memory = Memory(_capacity_tokens(index))
        self.prefill = Speed(fleet.prefill)
        self.decode = Speed(fleet.decode)
        # Requests from this router, from its replicas, and from nobody we know.
        self.inflight = 0
        self.peer_inflight = 0
        self.foreign_requests = 0
        self.foreign_waiting = 0
        self.foreign_tokens = 0
        # The ledger: the first two kinds together.
        self.sequences = 0
        self.context_tokens = 0
        self.prefilling = 0
        self.prefill_backlog_tokens = 0
        self.prefill_work = 0.0
        # The worker says that requests wait in its own queue.
        self.backed_up = False
        # A fading count of the new conversations placed here, as of the fleet's `placed_at`-th.
        self.placements = 0.0
        self.placed_at = 0
        self.has_unknown_blocks = False  # its cache may hold prompts that we never saw
        self._fleet = fleet
        self._sent_tokens = 0
        self._progress_at = 0.0
        self._prefill_clock_s = 0.0
        self._reported_at = 0.0
        self._was_waiting = False
        self._peak_sequences = 0
        self._peak_held_tokens = 0

    @property
    def learnt_prefill_tokens_per_s(self) -> float | None:
        """At the start of a prompt. None until the fleet has answered a request."""
        return 1 / self.prefill.unit_s if self._fleet.prefill.samples else None

    def backlog_s(self, now: float) -> float:
        """The time until the prompts sent here are computed. It grows again while they are overdue."""
        unit_s = self.prefill.unit_s
        foreign_s = self.foreign_waiting * self._fleet.prefill.mean_work * unit_s
        if not self.prefilling:
            return foreign_s
        return foreign_s + abs(self.prefill_work * unit_s - (now - self._progress_at))

    def shortfall_tokens(self, demand: _Demand) -> int:
        """The memory that running requests must free before the job fits."""
        memory, job = self.memory, demand.job
        needed = job.prefix.token_count + int(demand.output_tokens) * job.choice_count
        shortfall = needed + memory.held_tokens + self.foreign_tokens - memory.capacity_tokens
        return max(shortfall - memory.held_part(demand.visit.tip), 0) if shortfall > 0 else 0

    def evicted_tokens(self, new_tokens: int) -> int:
        """The cached tokens that computing so many would push out."""
        memory = self.memory
        blank = memory.capacity_tokens - memory.held_tokens - self.foreign_tokens - memory.idle_tokens
        return new_tokens if blank <= 0 else new_tokens - blank if new_tokens > blank else 0

    def charge(self, charge: Charge, block_tokens: int) -> None:
        if not self.prefilling:
            self._progress_at = charge.dispatched_at
        self._sent_tokens += charge.new_tokens
        self.prefilling += 1
        self.prefill_backlog_tokens += charge.new_tokens
        self.prefill_work += charge.work
        self.sequences += charge.choice_count
        self.context_tokens += charge.prompt_tokens * charge.choice_count
        self.memory.hold(charge.visit.tip, block_tokens, charge.extra_tokens)
        if self.sequences > self._peak_sequences:
            self._peak_sequences = self.sequences
        if self.memory.held_tokens > self._peak_held_tokens:
            self._peak_held_tokens = self.memory.held_tokens

    def note_first_token(self, charge: Charge, now: float) -> None:
        # Prompts are computed one after another, so this one had the time since the last first token.
        elapsed_s = max(now - self._progress_at, 0.0)
        self._progress_at = now
        self._prefill_clock_s += elapsed_s
        self._fleet.note_prefill(elapsed_s, now)
        self.prefill.observe(charge.work, elapsed_s)
        self._end_prefill(charge)
        charge.first_token_at = now
        charge.prefill_clock_s = self._prefill_clock_s
        charge.context_tokens = self.context_tokens

    def discharge(self, charge: Charge, now: float, *, ran: bool, output_tokens: int) -> None:
        if charge.first_token_at is None:
            self._end_prefill(charge)
        elif ran and output_tokens:
            self._learn_decode(charge, now - charge.first_token_at, output_tokens // charge.choice_count)
        self._sent_tokens += output_tokens
        self.sequences -= charge.choice_count
        self.context_tokens -= charge.prompt_tokens * charge.choice_count
        self.memory.release(charge.visit.tip, charge.extra_tokens, now, cached=ran)

    def note_report(self, now: float, running: int, waiting: int, kv_usage: float) -> None:
        """A report is a little old, so only what exceeds our own peak since the last one is foreign."""
        self.foreign_requests = max(running + waiting - self._peak_sequences, 0)
        self.foreign_waiting = min(waiting, self.foreign_requests)
        if self.foreign_requests:
            self._sent_tokens = 0
        unexplained = int(min(kv_usage, 1.0) * self.memory.capacity_tokens) - self._peak_held_tokens
        self.foreign_tokens = max(unexplained, 0) if running else 0
        self.backed_up = self._was_waiting and waiting > 0
        self._was_waiting = waiting > 0
        self._peak_sequences = self.sequences
        self._peak_held_tokens = self.memory.held_tokens
        self._reported_at = now

    def refresh(self, now: float) -> None:
        """Catches up with the index, and drops a report that has gone stale."""
        index = self.index
        self.memory.capacity_tokens = _capacity_tokens(index)
        indexed_tokens = index.block_count * index.block_tokens
        self.has_unknown_blocks = indexed_tokens > self._sent_tokens
        self.memory.limit_idle(indexed_tokens)
        if now - self._reported_at > _REPORT_TTL_S:
            self.note_report(now, 0, 0, 0.0)

    def _end_prefill(self, charge: Charge) -> None:
        self.prefilling -= 1
        self.prefill_backlog_tokens -= charge.new_tokens
        self.prefill_work = self.prefill_work - charge.work if self.prefilling else 0.0

    def _learn_decode(self, charge: Charge, elapsed_s: float, output_tokens: int) -> None:
        self._fleet.observe_reply(charge.prompt_tokens, output_tokens)
        if output_tokens > 1:
            stalled_s = self._prefill_clock_s - charge.prefill_clock_s
            context_tokens = (charge.context_tokens + self.context_tokens) / 2
            work = (output_tokens - 1) * (1 + context_tokens / DECODE_DOUBLING_TOKENS)
            self.decode.observe(work, max(elapsed_s - stalled_s, elapsed_s / 4))


def _capacity_tokens(index: CacheIndex) -> int:
    return max(index.capacity_blocks - 1, 1) * index.block_tokens  # vLLM reserves a null block
