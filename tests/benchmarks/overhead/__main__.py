"""Measures the router's own cost beside its peers, and prints the tables of docs/benchmarks.md."""

import os
import re
import subprocess
import sys

import click
import uvloop

from tests.benchmarks.overhead import report, scenes
from tests.support.shared import REPOSITORY, SHARED

PARTS = ("agents", "requests", "tokens", "stalls", "routing")
# Benchmarks of single parts, which print further rows of the second table.
ROUTING_BENCHMARKS = ("choice", "index")
_PAGE = REPOSITORY / "docs/benchmarks.md"
_TABLES = re.compile(r"(?<=<!-- measured -->\n).*(?=\n<!-- end of measured -->)", re.DOTALL)


@click.command()
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, help="Run only these.")
@click.option("--model", "models", type=click.Choice(list(report.MODELS)), multiple=True)
@click.option("--rounds", type=click.IntRange(1, 99), default=5, show_default=True)
@click.option("--write", is_flag=True, help="Put the tables into docs/benchmarks.md.")
@click.option("--beside", type=click.Path(exists=True, resolve_path=True), help="Run another checkout too.")
@click.option("--row", "rows", multiple=True, help="Of the requests, only these, such as agent or short.")
def main(parts, models, rounds, write, beside, rows):
    if write and (parts or models or beside or rows):
        raise click.UsageError("--write needs the whole run, and no other")
    if not (SHARED / "render/vocab").exists():
        raise click.ClickException(
            "it needs the Qwen3 and SmolLM2 files; WARMROUTE_TEST_DATA names their folder"
        )
    parts, figures = parts or PARTS, {model: {} for model in models or report.MODELS}
    load_before = os.getloadavg()[0]
    first = next(iter(figures))  # the vocabulary plays no part in relaying
    if "agents" in parts and "qwen3" in figures:
        figures["qwen3"] |= uvloop.run(scenes.agent_turns("qwen3", min(rounds, 5), beside))
    if "requests" in parts:
        for model in figures:
            figures[model] |= uvloop.run(scenes.requests(model, rounds, beside, rows))
    if "tokens" in parts:
        figures[first] |= uvloop.run(scenes.tokens(first, min(rounds, 3), beside))
    if "stalls" in parts:
        figures[first] |= uvloop.run(scenes.stalls(first, min(rounds, 3)))
    further_rows = [row for name in ROUTING_BENCHMARKS if "routing" in parts for row in _rows_of(name)]
    heading = f"Measured on {report.machine()}, with a load average of {load_before:.1f} at the start."
    lines = [heading, ""]
    for model, its_figures in figures.items():
        lines += [
            f"With the tokenizer and template of {report.MODELS[model]}:",
            "",
            *report.beside_peers(its_figures),
            "",
        ]
    lines += [*report.by_itself(figures[first]), *further_rows]
    print("\n".join(lines))
    if write:
        _PAGE.write_text(_TABLES.sub(lambda _: "\n".join(lines), _PAGE.read_text("utf-8")), "utf-8")


def _rows_of(name):
    print(name, file=sys.stderr)
    command = [sys.executable, "-m", f"tests.benchmarks.{name}"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return [line for line in lines if line.startswith("| ") and not re.match(r"(?i)\| (what|-)", line)]


if __name__ == "__main__":
    main()
