"""Stands in for the `vllm` command, to test how it is started and stopped without a GPU.

It records its arguments and environment in FAKE_VLLM_FOLDER, starts a child that ignores SIGTERM as a
stuck engine would, and then either fails or becomes a simulated worker.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

arguments = sys.argv[1:]
if "--help=all" in arguments:
    print("options:\n  --enable-prompt-token-ids, --no-enable-prompt-token-ids")
    sys.exit()
port = arguments[arguments.index("--port") + 1]
engine = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 120"])
record = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid(), engine.pid]}
Path(os.environ["FAKE_VLLM_FOLDER"], f"{port}.json").write_text(json.dumps(record))
if os.environ.get("FAKE_VLLM_BAD_GPU") == os.environ.get("CUDA_VISIBLE_DEVICES", ""):
    sys.exit("CUDA out of memory")
render_flags = json.loads(os.environ["WARMROUTE_ADDON_COMMAND"])[3:]
command = [sys.executable, "-m", "warmroute_workers", "worker", "--engine=sim", f"--port={port}"]
os.execv(sys.executable, [*command, "--time-scale=0", *render_flags])
