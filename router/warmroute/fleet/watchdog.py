"""Finds engines that hang or fail while /health stays green.

Neither silence nor failed requests prove anything: a prefill may be long, and a request may be at fault.
Either one only starts a trial, the smallest request that runs the engine, and its result decides.
"""

import asyncio
import time

from warmroute.fleet.client.probe import Answer, ProbeError, Prober, RouterOverloadedError
from warmroute.fleet.rank import Rank
from warmroute.fleet.worker import Worker, WorkerState

_FAILURES_BEFORE_TRIAL = 2
_SILENCE_BEFORE_TRIAL = 1 / 3  # of the stall timeout; the trial gets the rest
_BUSY_STATUSES = (429, 503)
# An engine compiles a kernel when it first meets a shape, and shows no progress meanwhile.
# So an engine that started recently may stall for several times the stall timeout.
_WARM_UP_S = 30 * 60
_WARM_UP_STALL_FACTOR = 4


class Watchdog:
    """Watches one rank."""

    def __init__(self, worker: Worker, rank: Rank, prober: Prober) -> None:
        self._worker = worker
        self._rank = rank
        self._prober = prober
        self._signs: tuple[float, ...] = ()
        self._looked_at = 0.0
        self._silent_s = 0.0  # adds up over requests, since impatient clients may each wait only a little
        self._trial: asyncio.Task[Answer | ProbeError] | None = None
        self._trial_s = 0.0  # how long the trial has run without progress
        self._made_at_s = time.time()

    @property
    def is_suspicious(self) -> bool:
        return self._trial is not None

    def look(self, now: float, stall_timeout_s: float) -> None:
        trial_after_s = stall_timeout_s * _SILENCE_BEFORE_TRIAL
        progressed = self._update_silence(now, trial_after_s)
        is_failing = self._worker.failures_in_a_row >= _FAILURES_BEFORE_TRIAL
        patience_s = stall_timeout_s * (_WARM_UP_STALL_FACTOR if self._may_compile() else 1)
        patience_s += self._rank.longest_step_s()
        if self._trial is None:
            if is_failing or self._silent_s >= trial_after_s:
                self._trial, self._trial_s = asyncio.create_task(self._run_trial()), 0.0
                self._worker.doubt()
        elif self._trial.done():
            outcome, self._trial = self._trial.result(), None
            self._judge_trial(outcome, progressed=progressed, is_overdue=self._silent_s >= patience_s)
        elif progressed and not is_failing:
            self._drop_trial()
        elif trial_after_s + self._trial_s >= patience_s:
            self._eject_as_hung(f"it answers /health but has produced no token for {patience_s:.0f} s")

    def stop(self) -> None:
        self._drop_trial()
        self._signs = ()

    def _may_compile(self) -> bool:
        info = self._worker.info
        if info is None or (info.add_on and info.add_on.simulated):
            return False
        return time.time() - (info.started_at_s or self._made_at_s) < _WARM_UP_S

    def _drop_trial(self) -> None:
        if self._trial:
            self._trial.cancel()
        self._trial = None

    def _update_silence(self, now: float, longest_gap_s: float) -> bool:
        """Returns whether the rank has made progress since the last look."""
        worker, rank = self._worker, self._rank
        # `progress_count` covers the whole worker, so with several ranks it would hide one rank's hang.
        has_own_signs = len(worker.ranks) > 1 and rank.load is not None
        signs = (*rank.engine_signs(), 0 if has_own_signs else worker.progress_count)
        progressed, self._signs = signs != self._signs, signs
        # A long gap between two looks means that the router stood still, so it counts only in part.
        elapsed_s, self._looked_at = min(now - self._looked_at, longest_gap_s), now
        if progressed:
            self._silent_s = self._trial_s = 0.0
            return True
        self._trial_s += elapsed_s
        if rank.target.inflight or (worker.exchanges and not has_own_signs):
            self._silent_s += elapsed_s
        return False

    async def _run_trial(self) -> Answer | ProbeError:
        trial = self._worker.verdict.trial
        assert trial is not None  # a worker has ranks only once it has answered one
        try:
            return await trial.run(self._prober, timeout_s=None, rank=self._rank.target.rank)
        except ProbeError as error:
            return error
        finally:
            self._worker.probe_now.set()

    def _judge_trial(self, outcome: Answer | ProbeError, *, progressed: bool, is_overdue: bool) -> None:
        if isinstance(outcome, RouterOverloadedError):
            return
        status = outcome.status if isinstance(outcome, Answer) else None
        self._worker.failures_in_a_row = 0
        if status == 200:
            self._silent_s = 0.0
            return
        problem = outcome.describe() if isinstance(outcome, Answer) else str(outcome)
        load = self._rank.load
        is_full = status in _BUSY_STATUSES and (
            progressed or self._worker.exchanges or (load and load.running)
        )
        if is_overdue:
            self._eject_as_hung(f"it produces no tokens, and {problem}")
        elif not is_full and self._worker.health is WorkerState.READY:
            self._worker.set_health(WorkerState.EJECTED, f"it fails even the smallest request: {problem}")

    def _eject_as_hung(self, reason: str) -> None:
        self.stop()
        if self._worker.health is WorkerState.READY:
            self._worker.set_health(
                WorkerState.EJECTED, f"hung: {reason}. If it was only slow, raise stall_timeout_s"
            )
        self._worker.abort_exchanges("hangs")
