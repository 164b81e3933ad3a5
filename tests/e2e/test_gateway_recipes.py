"""The recipes for a canary, for overflow and for leaving LiteLLM: their files and commands, as written."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.cluster import Cluster, Router, free_port, wait_until
from tests.support.dialects import question
from tests.support.models import tiny_model
from tests.support.shared import REPOSITORY
from tests.support.upstream import endpoint


class Recipe:
    """Only the checkpoints and the hosts are replaced."""

    def __init__(self, name, cluster, hosted):
        self.text = (REPOSITORY / f"docs/recipes/{name}.md").read_text().replace("\\\n", "")
        self.workers, self.hosted = cluster.add_workers(2), hosted
        config = re.sub(r"Qwen/[\w.-]+", cluster.settings.model, self.block("toml"))
        config = re.sub(r"http://gpu-(\d):8000", lambda found: self.workers[int(found[1]) - 1].url, config)
        self.file, port = cluster.folder / "warmroute.toml", free_port()
        self.file.write_text(config.replace("https://api.example.com/v1", hosted.url))
        self.router = Router(port, cluster.run("serve", f"--port={port}", "--config", self.file))
        self.router.process.wait_until(
            lambda: self.router.metric("warmroute_worker_state", state="ready") == config.count("127.0.0.1")
        )

    def block(self, language):
        return re.search(rf"```{language}\n(.*?)```", self.text, re.DOTALL)[1]

    def run_curls(self):
        commands = re.findall(
            r"^\$ (curl .*)", self.text.replace("http://127.0.0.1:8000", self.router.url), re.MULTILINE
        )
        return [
            subprocess.check_output(
                ["bash", "-o", "pipefail", "-c", each.replace("curl", "curl -sf")], text=True
            )
            for each in commands
        ]

    def ask(self, model, text="Hi", key=""):
        path, body = question("chat", text, stream=False, max_tokens=2)
        return self.router.post(path, body | {"model": model}, {"x-api-key": key})


@pytest.fixture
def follow(tmp_path):
    with Cluster(tiny_model(tmp_path)) as cluster, endpoint() as hosted:
        yield lambda name: Recipe(name, cluster, hosted)


def test_a_canary(follow):
    recipe = follow("canary")
    _, header, metrics = recipe.run_curls()
    assert re.fullmatch(r"x-warmroute-model: (stable|next)\s*", header) and header.split()[1] in metrics

    def on_next():
        return {
            n for n in range(60) if recipe.ask("coder", f"Task {n}").headers["x-warmroute-model"] == "next"
        }

    tenth = on_next()
    recipe.file.write_text(recipe.file.read_text().replace("stable = 9", "stable = 1"))
    recipe.run_curls()
    half = on_next()
    assert 0 < len(tenth) < 15 < len(half) < 45 and tenth < half
    recipe.workers[1].kill()
    assert on_next() == set()


def test_overflow(follow):
    recipe = follow("overflow")
    assert recipe.run_curls()[0].split()[1] == "coder"
    recipe.workers[0].faults(hang=True)
    with ThreadPoolExecutor() as clients:
        inside = clients.submit(recipe.ask, "coder", key="legal-key")
        wait_until(recipe.workers[0].open_requests)
        assert recipe.run_curls()[0].split()[1] == "hosted" and not inside.done()
        recipe.workers[0].faults()
    assert inside.result().headers["x-warmroute-model"] == "coder"
    recipe.workers[0].kill()
    assert wait_until(lambda: recipe.run_curls()[0].split()[1] == "hosted")
    count = len(recipe.hosted.requests)
    assert recipe.ask("coder", key="legal-key").status == 503 and len(recipe.hosted.requests) == count


def test_leaving_litellm(follow):
    recipe = follow("from-litellm")
    names = {entry["model_name"] for entry in yaml.safe_load(recipe.block("yaml"))["model_list"]}
    assert {entry["id"] for entry in json.loads(recipe.run_curls()[0])["data"]} == names
    assert {recipe.ask(name, key="client-key").status for name in ("coder", "hosted", "precise")} == {200}
    assert [sent["body"].get("temperature") for sent in recipe.hosted.requests] == [None, 0]
