"""The other routers and the load generator, each installed into an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = {
    "smg": ("smg==1.13.0", "smg-grpc-proto==0.4.28"),
    "vllm-router": ("vllm-router==0.1.17",),
    "litellm": ("litellm==1.108.22", "litellm[proxy]"),
    "aiperf": ("aiperf==0.13.0",),
}


def installed(name):
    """The path of a peer's command. The first call installs it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "warmroute" / REQUIREMENTS[name][0].replace("==", "-")
    if not (folder / "installed").exists():
        print(f"Installing {REQUIREMENTS[name][0]} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        (folder / "installed").touch()
    return folder / "bin" / name
