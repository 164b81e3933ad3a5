"""How fast workers are, learnt from their traffic.

The shape of the work is fixed here; only seconds per unit of work are learnt, for each target and for
the fleet. A target counts as average until its own timings clearly say otherwise.
"""

from math import exp

# At this context length, attention makes a prompt token cost twice what the first one does.
_PREFILL_DOUBLING_TOKENS = 25_000
# With this many tokens in the batch, a decode step takes twice as long as for one short request.
DECODE_DOUBLING_TOKENS = 150_000
# What a request costs before its first token, whatever its length.
_REQUEST_OVERHEAD_TOKENS = 300

# Each new timing multiplies the weight of earlier ones by this. A lower value follows a change of speed
# sooner, and follows noise too.
_DECAY = 0.97
# Timings within this factor of the fleet's, or within the slack, are noise.
_TOLERANCE = 1.25
_SLACK_S = 0.25
# A slow target's excess over the average halves once the fleet has this many timings without it, so that the
# target is tried again.
_FORGIVING_SAMPLES = 200
_BUSY_WINDOW_S = 60.0


def prefill_work(cached_tokens: float, prompt_tokens: int) -> float:
    """The work of computing the rest of a prompt, in tokens at the start of a prompt."""
    attention = 1 + (cached_tokens + prompt_tokens) / (2 * _PREFILL_DOUBLING_TOKENS)
    return (prompt_tokens - cached_tokens) * attention + _REQUEST_OVERHEAD_TOKENS


class FleetSpeed:
    def __init__(self, first_guess_s: float) -> None:
        self.unit_s = first_guess_s
        self.mean_work = 0.0
        self.samples = 0
        self._seconds = 0.0
        self._work = 0.0
        self._weight = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self._seconds = self._seconds * 0.99 + seconds
        self._work = self._work * 0.99 + work
        self._weight = self._weight * 0.99 + 1
        self.unit_s = max(self._seconds / self._work, 1e-9)
        self.mean_work = self._work / self._weight
        self.samples += 1


class Speed:
    """One target's seconds per unit of work."""

    def __init__(self, fleet: FleetSpeed) -> None:
        self._fleet = fleet
        self._seconds = 0.0
        self._work = 0.0
        self._last_sample = 0

    def observe(self, work: float, seconds: float) -> None:
        self._seconds = self._seconds * _DECAY + seconds
        self._work = self._work * _DECAY + work
        self._fleet.observe(work, seconds)
        self._last_sample = self._fleet.samples

    @property
    def unit_s(self) -> float:
        fleet = self._fleet
        average = fleet.unit_s
        expected_s = self._work * average
        if self._seconds > expected_s * _TOLERANCE + _SLACK_S:
            own = (self._seconds - _SLACK_S) / _TOLERANCE / self._work
        elif self._seconds * _TOLERANCE + _SLACK_S < expected_s:
            return (self._seconds * _TOLERANCE + _SLACK_S) / self._work
        else:
            return average
        return average + (own - average) / (1 + (fleet.samples - self._last_sample) / _FORGIVING_SAMPLES)


class FleetSpeeds:
    """The fleet's averages. The first guesses are for an 8B model on an H100, until a reply replaces them."""

    def __init__(self) -> None:
        self.prefill = FleetSpeed(2e-5)
        self.decode = FleetSpeed(6.5e-3)
        self.output_tokens = 256.0
        self.prompt_tokens = 0.0
        self._replies = 0
        self._prefill_s = 0.0
        self._prefill_at = 0.0

    @property
    def cold_prompt_s(self) -> float:
        """What a prompt of the mean length takes with nothing cached."""
        return prefill_work(0, int(self.prompt_tokens)) * self.prefill.unit_s

    def prefilling_targets(self, now: float) -> float:
        """How many targets were computing prompts, on average over the last minute or so."""
        return self._prefill_s * exp(min(self._prefill_at - now, 0.0) / _BUSY_WINDOW_S) / _BUSY_WINDOW_S

    def note_prefill(self, seconds: float, now: float) -> None:
        self._prefill_s = self.prefilling_targets(now) * _BUSY_WINDOW_S + seconds
        self._prefill_at = now

    def observe_reply(self, prompt_tokens: int, output_tokens: int) -> None:
        self._replies += 1
        window = min(self._replies, 200)
        self.prompt_tokens += (prompt_tokens - self.prompt_tokens) / window
        self.output_tokens += (output_tokens - self.output_tokens) / window
