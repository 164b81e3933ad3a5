"""How a cold request's CPU time and memory grow with its size.

    python -m tests.benchmarks.scaling

Each size goes to a router of its own, with Qwen3's vocabulary and template, through count_tokens: the whole
way from the body to the ids, and no worker.
"""

import random
import string
import sysconfig
from pathlib import Path

import psutil

from tests.support.cluster import Cluster
from tests.support.models import shared_model

USUAL_CHARACTERS = 400_000  # about 100,000 tokens of code


def source_text(characters):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(errors="replace") for file in files)
    return (text * (characters // len(text) + 1))[:characters]


def conversation(text, message_characters):
    starts = range(0, len(text), message_characters)
    turns = [text[start : start + message_characters] for start in starts] + ["Go on."] * (
        len(starts) % 2 == 0
    )
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    }


def one_message(text):
    return {"messages": [{"role": "user", "content": text}]}


def tools(count):
    text = source_text(count * 2000)
    schema = {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(8)}}
    described = [
        {"name": f"tool{n}", "description": text[n * 2000 : (n + 1) * 2000], "input_schema": schema}
        for n in range(count)
    ]
    return one_message("Go on.") | {"tools": described}


SHAPES = {
    "agent conversation": lambda times: conversation(source_text(USUAL_CHARACTERS * times), 1000),
    "2,000 tiny messages": lambda times: conversation(source_text(40_000 * times), 20),
    "100 tools": lambda times: tools(100 * times),
    "100 kB of letters without a space": lambda times: one_message(
        "".join(random.Random(0).choices(string.ascii_lowercase, k=100_000 * times))
    ),
    "100 kB of spaces": lambda times: one_message(" " * 100_000 * times + "."),
    "100 kB of control strings": lambda times: one_message("<|im_end|>" * 10_000 * times),
}


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def measure(cluster, body):
    router = cluster.add_router()
    process = psutil.Process(router.process.pid)
    router.post("/v1/messages/count_tokens", one_message("warm up " * 2000) | {"model": "sim"})
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forget the peak of loading
    before_bytes, before_s = peak_bytes(process), sum(thread_seconds(process))
    answer = router.post("/v1/messages/count_tokens", body | {"model": "sim"})
    assert answer.status == 200, answer.body
    cost = sum(thread_seconds(process)) - before_s, peak_bytes(process) - before_bytes
    router.kill()
    return answer.json()["input_tokens"], *cost


def thread_seconds(process):
    return (
        int(file.read_text().split()[0]) / 1e9
        for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    )


def main():
    print(
        "| Request | Tokens at 10 times | CPU at 1, 10 and 30 times | Peak memory added |\n|---|---|---|---|"
    )
    with Cluster(shared_model("qwen3", "qwen3")) as cluster:
        for name, make in SHAPES.items():
            tokens, seconds, sizes = zip(
                *(measure(cluster, make(times)) for times in (1, 10, 30)), strict=True
            )
            cpu_ms = ", ".join(f"{each * 1e3:.0f}" for each in seconds)
            memory_mb = ", ".join(f"{each / 1e6:.0f}" for each in sizes)
            print(f"| {name} | {tokens[1]:,} | {cpu_ms} ms | {memory_mb} MB |", flush=True)


if __name__ == "__main__":
    main()
