"""This machine's GPUs, and sharing them out."""

import os
import re
import subprocess
from pathlib import Path

from warmroute.errors import SetupError


def visible_gpus() -> list[str]:
    """The GPUs that we may use, as CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        listed = _ask_nvidia("index")
    return [name for name in listed.replace(",", " ").split() if not name.startswith("-")]


def driver_version() -> int | None:
    """The first number of the NVIDIA driver's version, if it can be told."""
    found = re.match(r"\s*(\d+)\.\d", _ask_nvidia("driver_version"))
    return int(found[1]) if found else None


def has_other_accelerator() -> bool:
    """Whether there is an AMD GPU, a TPU or the like, for which the operator may have a build of vLLM."""
    return Path("/dev/kfd").exists() or any(Path("/dev").glob("accel*"))


def share_out(gpus: list[str], workers: int, gpus_each: int) -> list[dict[str, str]]:
    """For each worker, the variables that give it GPUs of its own."""
    if workers * gpus_each > len(gpus):
        raise SetupError(
            f"{workers} worker(s) on {gpus_each} GPU(s) each need {workers * gpus_each}, but {len(gpus)} are "
            "visible; change --workers, the parallel sizes or CUDA_VISIBLE_DEVICES"
        )
    # nvidia-smi numbers GPUs by bus; CUDA by default puts the fastest first.
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    starts = range(0, workers * gpus_each, gpus_each)
    return [order | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + gpus_each])} for start in starts]


def _ask_nvidia(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
