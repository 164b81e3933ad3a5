"""The package as users install it, run far from the checkout."""

import subprocess
import sys

import pytest

from tests.support.models import tiny_model
from tests.support.shared import REPOSITORY
from tests.support.up import follow_the_curl_line, up

pytestmark = pytest.mark.install


def source(kind, folder):
    if kind == "checkout":
        return REPOSITORY
    if kind == "git":
        return f"git+{REPOSITORY.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, REPOSITORY], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("kind", ["checkout", "wheel", "git"])
def test_a_clean_install_serves_without_torch_or_transformers(tmp_path, kind):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    # No constraints: users get the newest versions that the package admits.
    subprocess.run(
        [environment / "bin/pip", "install", "-q", "--no-compile", source(kind, tmp_path)], check=True
    )
    [packages] = environment.glob("lib/python*/site-packages")
    assert not [name for name in ("torch", "transformers") if (packages / name).exists()]
    assert (packages / "warmroute_workers/vllm/cpu-constraints.txt").exists()
    model = f"--model={tiny_model(tmp_path / 'model')}"
    with up(tmp_path, model, "--engine=sim", command=[environment / "bin/warmroute"]) as router:
        assert follow_the_curl_line(router).json()["choices"][0]["message"]["content"]
        assert router.get("/status").headers["content-type"].startswith("text/html")
        for file in (REPOSITORY / "router/warmroute/gateway/handlers/status").iterdir():
            assert router.get(f"/status/{file.name}").body == file.read_bytes()
        assert router.process.terminate() == 0
