"""Virtual time, and an engine that runs in it."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from warmroute_workers.sim.engine import Engine, Load, Step
from warmroute_workers.sim.engine_request import EngineRequest

# From the router to an idle engine's first step.
_WAKE_S = 0.002


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()

    def at(self, time: float, action: Callable[[Any], None], argument: Any = None) -> None:
        heappush(self._agenda, (time, next(self._order), action, argument))

    def run(self) -> None:
        while self._agenda:
            self.now, _, action, argument = heappop(self._agenda)
            action(argument)


class VirtualWorker:
    """Takes a run of pure decode steps as one event, and cuts it short when a request arrives."""

    def __init__(
        self, number: int, engine: Engine, clock: Clock, on_step: Callable[[int, Step], None]
    ) -> None:
        self.engine = engine
        self._number = number
        self._clock = clock
        self._on_step = on_step
        self._arrivals: list[tuple[Callable[[Any], None], Any]] = []
        self._active = False
        self._run_started_at = 0.0
        self._run_steps = 0
        self._run_number = 0
        self._pulls: deque[tuple[EngineRequest, VirtualWorker]] = deque()  # the first is under way
        self._hand_overs: dict[EngineRequest, tuple[VirtualWorker, EngineRequest]] = {}

    def add(
        self,
        request: EngineRequest,
        *,
        pull_from: "VirtualWorker | None" = None,
        hand_over: "tuple[VirtualWorker, EngineRequest] | None" = None,
    ) -> None:
        """`hand_over` names a finished prefill leg, whose blocks are freed once they are copied."""
        if hand_over:
            request.handed_over = True
            self._hand_overs[request] = hand_over
        if pull_from is None:
            self._between_steps(self.engine.add, request)
            return
        self._pulls.append((request, pull_from))
        if len(self._pulls) == 1:
            self._start_pull()

    def release(self, request: EngineRequest) -> None:
        """Frees the blocks of a finished prefill leg."""
        self._between_steps(self.engine.release, request)

    def _start_pull(self) -> None:
        """One pull at a time, so that requests with a common prefix fetch it once."""
        engine, (request, source) = self.engine, self._pulls[0]
        start = engine.local_tokens(request)
        end = source.engine.cache.tier_reach(request.block_hashes, request.prompt_tokens, start)
        self._clock.at(
            self._clock.now + (end - start) * engine.times.peer_token_s, self._end_pull, (start, end)
        )

    def _end_pull(self, positions: tuple[int, int]) -> None:
        request, _ = self._pulls.popleft()
        self.engine.receive(request, *positions)
        self._between_steps(self.engine.add, request)
        if self._pulls:
            self._start_pull()

    def _end_load(self, load: Load) -> None:
        self._between_steps(self.engine.finish_load, load)
        if hand_over := self._hand_overs.pop(load.request, None):
            prefill_worker, prefill_request = hand_over
            prefill_worker.release(prefill_request)

    def _between_steps(self, action: Callable[[Any], None], argument: Any) -> None:
        self._arrivals.append((action, argument))
        if not self._active:
            self._active = True
            self._clock.at(self._clock.now + _WAKE_S, self._go_on)
        elif self._run_steps and len(self._arrivals) == 1:
            self._cut_run()

    def _go_on(self, _: None = None) -> None:
        engine = self.engine
        for action, argument in self._arrivals:
            action(argument)
        self._arrivals.clear()
        if steps := engine.quiet_steps():
            self._run_started_at = self._clock.now
            self._plan_run(steps)
        elif engine.busy:
            step = engine.step()
            if step.load:
                self._clock.at(self._clock.now + step.load.duration_s, self._end_load, step.load)
            self._clock.at(self._clock.now + step.duration_s, self._end_step, step)
        else:
            self._active = False

    def _plan_run(self, steps: int) -> None:
        self._run_steps = steps
        self._run_number += 1
        ends_at = self._run_started_at + self.engine.quiet_duration_s(steps)
        self._clock.at(ends_at, self._end_run, self._run_number)

    def _cut_run(self) -> None:
        """Ends the run with the step that is under way."""
        duration_s, elapsed_s = self.engine.quiet_duration_s, self._clock.now - self._run_started_at
        # Later steps are slower, so the mean step gives too few.
        steps = max(int(self._run_steps * elapsed_s / duration_s(self._run_steps)), 1)
        while steps < self._run_steps and duration_s(steps) < elapsed_s:
            steps += 1
        if steps < self._run_steps:
            self._plan_run(steps)

    def _end_run(self, run_number: int) -> None:
        if run_number == self._run_number:
            steps, self._run_steps = self._run_steps, 0
            self._end_step(self.engine.step(steps))

    def _end_step(self, step: Step) -> None:
        self._on_step(self._number, step)
        self._go_on()
