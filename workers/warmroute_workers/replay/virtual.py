"""Virtual time, and an engine that runs in it."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from warmroute_workers.sim.engine import Engine, EngineRequest, Step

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
        self._arrivals: list[EngineRequest] = []
        self._active = False
        self._run_started_at = 0.0
        self._run_steps = 0
        self._run_number = 0

    def add(self, request: EngineRequest) -> None:
        self._arrivals.append(request)
        if not self._active:
            self._active = True
            self._clock.at(self._clock.now + _WAKE_S, self._go_on)
        elif self._run_steps and len(self._arrivals) == 1:
            self._cut_run()

    def _go_on(self, _: None = None) -> None:
        engine = self.engine
        for request in self._arrivals:
            engine.add(request)
        self._arrivals.clear()
        if steps := engine.quiet_steps():
            self._run_started_at = self._clock.now
            self._plan_run(steps)
        elif engine.busy:
            step = engine.step()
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
