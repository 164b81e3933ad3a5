"""Savings in words: a few lines for the terminal, and one page that needs no other file."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

import jinja2

from warmroute_workers.sizing.savings import NOISE, RIVALS, Savings, Step

_FIGURES = {
    "prefill_s": "GPU time on prompts",
    "ttft_mean_s": "Mean first token",
    "ttft_p95_s": "p95 first token",
}
_LABELS = {
    "warmroute": "warmroute",
    "round_robin": "round robin",
    "sglang": "SGLang's rule",
    "lmetric": "vllm-router's kv_aware rule",
    "dynamo": "Dynamo's rule",
    "llmd_blend": "llm-d's weighted rule",
    "llmd_gate": "llm-d's default rule",
}
_NEAR_HIT_RATE, _NEAR_TIME = 0.03, 0.25
_NO_STEP = "Nothing stands out: no tier, added worker or client edit would gain much."


def as_text(savings: Savings, notes: Sequence[str]) -> str:
    lines = [f"{title}: {ours}. {' '.join(verdicts)}" for title, ours, verdicts in _findings(savings)]
    steps = [f"  {n}. {step.advice}. {_worth(savings, step)}" for n, step in enumerate(savings.steps[:3], 1)]
    next_lines = ["What would help most:", *steps] if steps else [_NO_STEP]
    return "\n".join([*lines, "", *next_lines, "", *notes, _nearness(savings)])


def as_page(savings: Savings, title: str, notes: Sequence[str]) -> str:
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        .from_string(template)
        .render(
            title=title,
            findings=_findings(savings),
            charts={
                name: [(_LABELS[policy], getattr(run, figure)) for policy, run in savings.policies.items()]
                for figure, name in _FIGURES.items()
            },
            steps=[(step.advice, _worth(savings, step)) for step in savings.steps],
            no_step=_NO_STEP,
            nearness=_nearness(savings),
            notes=notes,
            duration=_duration,
        )
    )


def _findings(savings: Savings) -> Iterator[tuple[str, str, list[str]]]:
    """Each figure beside that of round robin, and of the rival that is best at it."""
    for figure, title in _FIGURES.items():
        seconds = {name: getattr(run, figure) for name, run in savings.policies.items()}
        ours, best = seconds["warmroute"], min(RIVALS, key=seconds.__getitem__)
        others = {"round robin": seconds["round_robin"], f"the best rival, {_LABELS[best]}": seconds[best]}
        yield (
            title,
            _duration(ours),
            [f"{_verdict(ours, s)} {name} ({_duration(s)})." for name, s in others.items()],
        )


def _verdict(ours: float, theirs: float) -> str:
    if max(ours, theirs) < (1 + NOISE) * min(ours, theirs):
        return "A tie with"
    return (
        f"{min(1 - ours / theirs, 0.99):.0%} less than"
        if ours < theirs
        else f"{ours / theirs - 1:.0%} more than"
    )


def _worth(savings: Savings, step: Step) -> str:
    ours, gains = savings.policies["warmroute"], []
    if (share := step.prefill_s / ours.prefill_s) >= (NOISE if step.ttft_mean_s is not None else 0):
        gains.append(f"{_duration(step.prefill_s)} of GPU time ({min(share, 1):.0%})")
    if step.ttft_mean_s and (share := step.ttft_mean_s / ours.ttft_mean_s) >= NOISE:
        gains.append(f"{_duration(step.ttft_mean_s)} of the mean first token ({share:.0%})")
    return f"Saves {' and '.join(gains)}."


def _nearness(savings: Savings) -> str:
    ours, recorded = savings.policies["warmroute"], savings.recorded
    if recorded is None:
        return "This is not a capture, so there is no real run to check the replay against."
    facts = f"a request took {_duration(ours.e2e_mean_s)}, against {_duration(recorded.e2e_mean_s)} recorded"
    is_near = abs(ours.e2e_mean_s - recorded.e2e_mean_s) <= _NEAR_TIME * recorded.e2e_mean_s
    if recorded.hit_rate is not None:
        facts = f"it hit {ours.hit_rate:.1%} against {recorded.hit_rate:.1%} recorded, and {facts}"
        is_near = is_near and abs(ours.hit_rate - recorded.hit_rate) <= _NEAR_HIT_RATE
    if is_near:
        return f"The replay came near: {facts}."
    return (
        f"The replay is far off, so take these figures as rough: {facts}. "
        "Time a worker with `warmroute calibrate`, and pass `--step-times`."
    )


def _duration(seconds: float) -> str:
    for unit_s, unit, least in (3600, "h", 1), (60, "min", 2), (1, "s", 1):
        if seconds >= least * unit_s:
            return f"{seconds / unit_s:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
