"""What the simulated benchmarks share: their arguments, a folder of finished runs, and table printing."""

import argparse
import gc
import sys
import time
from pathlib import Path
from statistics import fmean

import msgspec

from tests.benchmarks.scheduling_points import TIME_FACTORS, TRACE_FILES


def parser(description):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("traces", type=Path, help=f"holds {' and '.join(TRACE_FILES.values())}")
    options.add_argument(
        "--results", type=Path, required=True, help="keeps each run, so that it is made once"
    )
    seeds = range(len(TIME_FACTORS))
    options.add_argument("--seeds", type=int, nargs="+", choices=seeds, default=seeds)
    return options


class Runs:
    def __init__(self, traces, results, seeds):
        self.traces, self.results, self.seeds = traces, results, seeds
        results.mkdir(parents=True, exist_ok=True)
        gc.disable()

    def _kept(self, name, simulate, seed):
        path = self.results / f"{name}_{seed}.json"
        if not path.exists():
            started_s = time.process_time()
            path.write_bytes(msgspec.json.encode(simulate(seed)))
            print(f"{path.stem}: {time.process_time() - started_s:.1f} s of CPU", file=sys.stderr)
            gc.collect()
            gc.freeze()
        return msgspec.json.decode(path.read_bytes())

    def means(self, name, simulate):
        """The mean of each figure over the seeds."""
        results = [self._kept(name, simulate, seed) for seed in self.seeds]
        return {key: fmean(each[key] or 0 for each in results) for key in results[0]}


def print_table_head(*headings):
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
