"""NVIDIA's aiperf replays the start of the Mooncake conversation trace through the router.

python -m tests.benchmarks.aiperf_replay [REQUESTS]

The four workers are simulated. It fails unless aiperf counts an answer for every request.
"""

import itertools
import json
import lzma
import os
import subprocess
import sys

from tests.benchmarks.overhead.contenders import MODEL, Arena
from tests.benchmarks.overhead.peers import installed
from tests.support.real import REAL_MODEL
from tests.support.shared import shared_path

FLAGS = [
    "--endpoint-type=chat",
    "--streaming",
    "--custom-dataset-type=mooncake_trace",
    "--fixed-schedule",
    "--ui-type=none",
    "--no-gpu-telemetry",
    "--no-server-metrics",
    "--workers-max=1",
    "--record-processors=1",
]


def main(request_count):
    aiperf = installed("aiperf")
    with Arena("smollm2") as arena:
        folder = arena.cluster.folder
        with lzma.open(shared_path("routing/traces/mooncake_conversation.jsonl.xz")) as trace:
            (folder / "trace.jsonl").write_bytes(b"".join(itertools.islice(trace, request_count)))
        router = arena.ours(arena.cluster.add_workers(4, time_scale=1))
        router.await_answers()
        command = [aiperf, "profile", f"--model={MODEL}", f"--tokenizer={REAL_MODEL}", f"--url={router.url}"]
        command += [f"--input-file={folder / 'trace.jsonl'}", f"--artifact-dir={folder / 'out'}", *FLAGS]
        subprocess.run(command, check=True, timeout=900, cwd=folder, env=os.environ | {"DO_NOT_TRACK": "1"})
        report = json.loads((folder / "out/profile_export_aiperf.json").read_text())
        answered, errors = int(report["request_count"]["avg"]), report.get("error_summary") or []
        cached, billed = (router.metric(f"warmroute_{kind}_tokens_total") for kind in ("cached", "prompt"))
        print(f"Answered {answered} of {request_count}, {cached / billed:.1%} cached. Errors: {errors}")
        raise SystemExit(answered != request_count or bool(errors))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
