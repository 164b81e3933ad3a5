"""Records a release for test_releases.py: `make release-snapshot ARGS=COMMIT`. It needs redis-server."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASES = HERE / "releases"


def snapshot(commit):
    """Unpacks the commit, and has its own code record itself."""
    name = subprocess.check_output(["git", "rev-parse", "--short=7", commit], text=True).strip()
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(
            ["tar", "-x", "-C", tree], input=subprocess.check_output(["git", "archive", name]), check=True
        )
        shutil.copytree(HERE, Path(tree, "tests", "promises"), dirs_exist_ok=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([f"{tree}/router", f"{tree}/workers"])}
        code = f"from tests.promises.snapshot import record; record({str(RELEASES / name)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=tree, env=environment, check=True)


def record(folder):
    from tests.promises import files, interface, serving

    with serving.running() as running:
        http = serving.describe_http(running.router, serving.candidate_paths())
        stored = serving.store_everything(running)
    flags = interface.describe_flags()
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, entries in {
        "flags": flags,
        "http": dict.fromkeys(http),
        "stored": stored,
        "files": files.store_everything(),
    }.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        Path(folder, f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    snapshot(sys.argv[1] if len(sys.argv) > 1 else "HEAD")
