"""Feeds mutated fixtures to the parsers that we wrote, for a bounded time.

    python -m tests.fuzz.run [--seconds 30] [--seed 0] [TARGET ...]

A target is a module in `targets/` with `seeds() -> list[bytes]` and `check(data)`. `check` returns for any
input that its parser reads or refuses properly; what it raises is a crash. `WORDS`, if it has them, are
byte strings that mean something to the parser.
"""

import argparse
import importlib
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

HANG_CPU_S = 2.0
_MAX_INPUT_BYTES = 1 << 20
_NUMBER = re.compile(rb"\d+")
_WORDS = [
    *(b"\0", b"\xff" * 4, b"\xff" * 8, b"\x7f\xff\xff\xff", b"\xef\xbb\xbf", b"\r\n", b"\n", b'"', b"\\"),
    *(b"null", b"true", b"[]", b"{}", b'""', b"\\ud800", b"[" * 2000),
]
_NUMBERS = [b"0", b"-1", b"1.5", b"1e999", b"NaN", b"4294967296", b"9" * 20, b"9" * 5000, b"null", b'"1"']


class HangError(BaseException):
    """Not an Exception, which a parser might catch."""


def target_names():
    return sorted(path.stem for path in (Path(__file__).parent / "targets").glob("[!_]*.py"))


def load(name):
    return importlib.import_module(f"tests.fuzz.targets.{name}")


def mutate(rng, seeds, words):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        start = rng.randint(0, len(data))
        end = min(start + rng.choice((0, 1, 1, 2, 4, 8, 32, 256)), len(data))
        match rng.randrange(7):
            case 0:
                data[start:end] = rng.randbytes(end - start)
            case 1:
                del data[start:end]
            case 2:
                del data[start:]
            case 3:
                data[start:end] = data[start:end] * rng.choice((2, 16, 4000))
            case 4:
                data[start:end] = rng.choice(words)
            case 5:
                other = rng.choice(seeds)
                data[start:end] = other[rng.randint(0, len(other)) :][: rng.choice((8, 64, 4096))]
            case _:
                if number := _NUMBER.search(bytes(data), start):
                    data[number.start() : number.end()] = rng.choice(_NUMBERS)
    return bytes(data[:_MAX_INPUT_BYTES])


def fuzz(target, rng, seconds):
    """The number of inputs tried, and the shortest input for each distinct failure."""
    seeds, words = target.seeds(), [*_WORDS, *getattr(target, "WORDS", ())]
    failures, count, deadline = {}, 0, time.monotonic() + seconds
    previous = signal.signal(signal.SIGPROF, _hang)  # CPU time, so that a busy machine makes no hang
    try:
        while time.monotonic() < deadline:
            data, count = mutate(rng, seeds, words), count + 1
            if (failure := _try(target, data)) and len(data) < len(failures.get(failure, data + b" ")):
                failures[failure] = data
    finally:
        signal.signal(signal.SIGPROF, previous)
    return count, failures


def _try(target, data):
    try:
        signal.setitimer(signal.ITIMER_PROF, HANG_CPU_S)
        try:
            target.check(data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, HangError) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name != "_hang"]
        return f"{type(error).__name__} at {frames[-1].filename}:{frames[-1].lineno}"
    return None


def _hang(*_):
    raise HangError


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", help=", ".join(target_names()))
    parser.add_argument("--seconds", type=float, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    failed = False
    for name in arguments.targets or target_names():
        count, failures = fuzz(load(name), random.Random(arguments.seed), arguments.seconds)
        print(f"{name}: {count} inputs, {len(failures)} failures")
        for failure, data in failures.items():
            with tempfile.NamedTemporaryFile(prefix=f"fuzz-{name}-", delete=False) as file:
                file.write(data)
            print(f"  {failure}; its input is in {file.name}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
