"""The Markdown tables of docs/benchmarks.md."""

import os
import platform
import re
from pathlib import Path
from statistics import median

from tests.benchmarks.overhead.contenders import NAMES, OURS, TOKENIZING
from tests.benchmarks.overhead.workloads import CHAT, MESSAGES, RESPONSES

MODELS = {"qwen3": "Qwen3", "smollm2": "SmolLM2"}

# Title, our row, the peers' row, and each model's target. Every dialect is held against the peers' chat.
_COMPARISONS = (
    ("32k turn, chat (ms)", "turn", "turn", dict.fromkeys(MODELS, 0.5)),
    ("32k turn, Messages (ms)", "messages turn", "turn", dict.fromkeys(MODELS, 0.5)),
    ("cold 27k prompt (ms)", "cold", "cold", {"qwen3": 0.4}),
    ("31k message, new last line (ms)", "last line", "last line", dict.fromkeys(MODELS, 0.2)),
    ("short chat (ms)", "short", "short", dict.fromkeys(MODELS, 1.0)),
    ("streamed chunk, chat (µs)", CHAT, CHAT, dict.fromkeys(MODELS, 1.0)),
    ("streamed chunk, Messages (µs)", MESSAGES, CHAT, dict.fromkeys(MODELS, 1.3)),
    ("streamed chunk, Responses (µs)", RESPONSES, CHAT, dict.fromkeys(MODELS, 1.3)),
    ("idle memory (MB)", "memory", "memory", {"smollm2": 1.0}),
)


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {name[1] if name else platform.machine()}, Python {platform.python_version()}"


def beside_peers(figures_by_model):
    rows = [["Work", "Model", *NAMES, "Ratio", "Target"], ["---"] * 2 + ["---:"] * (len(NAMES) + 1) + ["---"]]
    for title, our_row, their_row, targets in _COMPARISONS:
        for model, figures in figures_by_model.items():
            if our_row not in figures:
                continue
            ours, theirs = figures[our_row][OURS], figures[their_row]
            ratio = _ratio(ours, theirs[min(TOKENIZING, key=lambda name: median(theirs[name]))])
            cells = [_number(median(figures[our_row][n])) if n in figures[our_row] else "" for n in NAMES]
            rows.append([title, MODELS[model], *cells, f"{ratio:.2f}", _verdict(ratio, targets.get(model))])
    return _lines(rows)


def by_itself(figures_by_model):
    rows = [["What", "Measured", "Target"], ["---"] * 3]
    for model, figures in figures_by_model.items():
        for title, over, under, target in (
            ("A turn at 320k tokens against one at 32k", "long turn", "turn", 10),
            (
                "p99 gap between tokens under twenty cold 200k prompts, against none",
                "busy gap",
                "quiet gap",
                2,
            ),
        ):
            if over in figures:
                high, low = figures[over][OURS], figures[under][OURS]
                ratio = _ratio(high, low)
                measured = f"{_number(median(high))} ms against {_number(median(low))}: {ratio:.1f} times"
                rows.append([f"{title}, {MODELS[model]}", measured, _verdict(ratio, target)])
    return _lines(rows)


def _ratio(numerators, denominators):
    """Taken within each round, since the machine's speed drifts between rounds."""
    return median(over / under for over, under in zip(numerators, denominators, strict=True))


def _verdict(ratio, target):
    return "" if target is None else f"at most {target:g}: {'met' if ratio <= target else '**missed**'}"


def _number(value):
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _lines(rows):
    return ["| " + " | ".join(row) + " |" for row in rows]
