"""Finds engines that hang or fail while /health stays green.

Neither silence nor failed requests prove anything: a prefill may be long, a request poisonous.
Both only start a trial, and the worker is judged by that.
"""

import asyncio

from warmroute.fleet.probe import Answer, ProbeError, Prober
from warmroute.fleet.rank import Rank
from warmroute.fleet.worker import Worker, WorkerState

_FAILURES_BEFORE_TRIAL = 2
_SILENCE_BEFORE_TRIAL = 1 / 3  # of the stall timeout; the trial gets the rest
_BUSY_STATUSES = (429, 503)


class Watchdog:
    """Watches one rank."""

    def __init__(self, worker: Worker, rank: Rank, prober: Prober) -> None:
        self._worker = worker
        self._rank = rank
        self._prober = prober
        self._signs: tuple[float, ...] = ()
        self._quiet_since = 0.0
        self._trial: asyncio.Task[Answer | ProbeError] | None = None
        self._trial_since = 0.0

    def look(self, now: float, stall_timeout_s: float) -> None:
        signs = self._current_signs()
        progressed, self._signs = signs != self._signs, signs
        busy = self._rank.target.inflight > 0 or (len(self._worker.ranks) == 1 and self._worker.exchanges)
        if progressed or not busy:
            self._quiet_since = now
        if progressed:
            self._trial_since = now  # the trial is only waiting its turn
        if self._trial is None:
            silent = now - self._quiet_since >= stall_timeout_s * _SILENCE_BEFORE_TRIAL
            if silent or self._worker.failures_in_a_row >= _FAILURES_BEFORE_TRIAL:
                self._trial, self._trial_since = asyncio.create_task(self._run_trial()), now
        elif self._trial.done():
            outcome, self._trial = self._trial.result(), None
            self._judge_trial(outcome, progressed, now, stall_timeout_s)
        elif self._is_overdue(now - self._trial_since, stall_timeout_s):
            self._judge_hung("it answers /health but produces no tokens")

    def stop(self) -> None:
        if self._trial:
            self._trial.cancel()
        self._trial, self._signs = None, ()

    def _current_signs(self) -> tuple[float, ...]:
        # Reply bytes are counted for the whole worker, where one rank's would hide another's hang.
        has_own_signs = len(self._worker.ranks) > 1 and self._rank.load is not None
        return (*self._rank.engine_signs(), 0 if has_own_signs else self._worker.progress_count)

    def _is_overdue(self, waited_s: float, stall_timeout_s: float) -> bool:
        return waited_s >= stall_timeout_s * (1 - _SILENCE_BEFORE_TRIAL) + self._rank.longest_step_s()

    async def _run_trial(self) -> Answer | ProbeError:
        try:
            if (trial := self._worker.verdict.trial) is None:
                return ProbeError("it is not verified")
            return await trial.run(self._prober, timeout_s=None, rank=self._rank.target.rank)
        except ProbeError as error:
            return error
        finally:
            self._worker.attention.set()

    def _judge_trial(
        self, outcome: Answer | ProbeError, progressed: bool, now: float, stall_timeout_s: float
    ) -> None:
        status = outcome.status if isinstance(outcome, Answer) else None
        self._worker.failures_in_a_row = 0
        if status == 200:
            self._quiet_since = now
            return
        problem = outcome.describe() if isinstance(outcome, Answer) else str(outcome)
        if self._is_overdue(
            now - self._quiet_since - stall_timeout_s * _SILENCE_BEFORE_TRIAL, stall_timeout_s
        ):
            self._judge_hung(f"it produces no tokens, and {problem}")
        elif status in _BUSY_STATUSES and (progressed or self._worker.exchanges):
            return  # a full queue
        elif self._worker.health is WorkerState.READY:
            self._worker.judge(WorkerState.EJECTED, f"it fails even the smallest request: {problem}")

    def _judge_hung(self, reason: str) -> None:
        self.stop()
        if self._worker.health is WorkerState.READY:
            self._worker.judge(WorkerState.EJECTED, f"hung: {reason}")
        self._worker.abort_exchanges("the worker hangs")
