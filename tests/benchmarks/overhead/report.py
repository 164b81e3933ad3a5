"""The Markdown tables of docs/benchmarks.md."""

import os
import platform
import re
from pathlib import Path
from statistics import median

from tests.benchmarks.overhead.contenders import EVENT_PER_TOKEN, NAMES, OURS, TOKENIZING
from tests.benchmarks.overhead.workloads import CHAT, MESSAGES, RESPONSES

MODELS = {"qwen3": "Qwen3", "smollm2": "SmolLM2"}

# Title, row, which of ours, and the peers' row. Every dialect is held against the peers' chat.
_COMPARISONS = (
    ("140k agent turn with 400 streamed tokens (ms)", "whole turn", OURS, "whole turn"),
    ("The same with an event for each token (ms)", "whole turn", EVENT_PER_TOKEN, "whole turn"),
    ("140k agent turn, prompt only (ms)", "agent", OURS, "agent"),
    ("320k turn (ms)", "long turn", OURS, "long turn"),
    ("32k turn (ms)", "turn", OURS, "turn"),
    ("Cold 27k prompt (ms)", "cold", OURS, "cold"),
    ("31k message, new last line (ms)", "last line", OURS, "last line"),
    ("Short chat (ms)", "short", OURS, "short"),
    *(
        (f"Streamed token, {dialect}{manner} (µs)", path, name, CHAT)
        for name, manner in ((OURS, ""), (EVENT_PER_TOKEN, ", an event for each"))
        for dialect, path in (("chat", CHAT), ("Messages", MESSAGES), ("Responses", RESPONSES))
    ),
    ("Idle memory (MB)", "memory", OURS, "memory"),
)


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {name[1] if name else platform.machine()}, Python {platform.python_version()}"


def beside_peers(figures):
    """One model's table."""
    names = [name for name in NAMES if any(name in row for row in figures.values())]
    ratios = [f"Over {name.split()[0]}" for name in TOKENIZING]
    rows = [["Work", *ratios, *names], ["---"] + ["---:"] * (len(ratios) + len(names))]
    for title, our_row, which, their_row in _COMPARISONS:
        if our_row in figures:
            shown = figures[our_row] | {OURS: figures[our_row][which]}
            cells = [f"{ratio(shown[OURS], figures[their_row][name]):.2f}" for name in TOKENIZING]
            rows.append([title, *cells, *(_number(median(shown[n])) if n in shown else "" for n in names)])
    return _lines(rows)


def by_itself(figures):
    rows = [["What", "Measured"], ["---"] * 2]
    if "events" in figures:
        events = {name: f"{median(counts):.0f}" for name, counts in figures["events"].items()}
        rows.append(
            [
                "Events in an agent's reply of 400 tokens",
                f"{events[OURS]}; {events[EVENT_PER_TOKEN]} without the interval",
            ]
        )
    if "busy gap" in figures:
        busy, quiet = figures["busy gap"][OURS], figures["quiet gap"][OURS]
        measured = (
            f"{_number(median(busy))} ms against {_number(median(quiet))}: {ratio(busy, quiet):.1f} times"
        )
        rows.append(["p99 gap between tokens under twenty cold 200k prompts, against none", measured])
    return _lines(rows)


def ratio(numerators, denominators):
    """Taken within each round, since the machine's speed drifts between rounds."""
    return median(over / under for over, under in zip(numerators, denominators, strict=True))


def _number(value):
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _lines(rows):
    return ["| " + " | ".join(row) + " |" for row in rows]
