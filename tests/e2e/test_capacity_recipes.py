"""The recipes on a low hit rate and on sizing a fleet, run against simulated workers."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.shared import REPOSITORY

CHAT = "/v1/chat/completions"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path), fast_engines=False) as cluster:
        yield cluster


def words(seed, count):
    return " ".join(random.Random(seed).choices(["the", "cache", "of", "a", "worker", "turn", "is"], k=count))


def follow(recipe, cluster, replacements, **variables):
    """Runs a recipe's commands but `serve`, and returns what they print."""
    text = (REPOSITORY / "docs/recipes" / recipe).read_text()
    script = "\n".join(line for line in re.findall(r"^\$ (.*)", text, re.M) if " serve " not in line)
    for old, new in {"curl ": "curl --fail ", **replacements}.items():
        script = script.replace(old, new)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, **variables}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=cluster.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_recipe_finds_a_clock_and_a_reset_is_not_called_eviction(cluster):
    worker = cluster.add_worker()
    router = cluster.add_router()
    for name, minute in ("first", 1), ("second", 2):
        system = {"role": "system", "content": f"It is 10:0{minute}. {words(0, 500)}"}
        body = {"model": "sim", "messages": [system, {"role": "user", "content": "Hello"}], "max_tokens": 30}
        (cluster.folder / f"{name}.json").write_text(json.dumps(body))
        request_id = router.post(CHAT, body).headers["x-request-id"]
    replacements = {"http://127.0.0.1:8000": router.url, "Qwen/Qwen3-8B": cluster.settings.model}
    output = follow("low-hit-rate.md", cluster, replacements, ID=request_id)
    assert float(re.search(r'cause="changed".*} (\S+)', output)[1]) > 400
    assert re.search(r'"diverged_at_message": ?0', output)
    assert "10:0" in output

    worker.post("/reset_prefix_cache")
    router.post(CHAT, body)
    assert wait_until(lambda: router.metric("warmroute_missed_tokens_total", cause="lost")) > 400
    assert router.metric("warmroute_missed_tokens_total", cause="evicted") == 0


def test_the_recipe_replays_a_capture_at_the_live_hit_rate_and_plans_a_fleet(cluster):
    """The replies come back in the next prompts, and are a tenth of the hit rate."""
    cluster.add_worker()
    router = cluster.add_router("--capture", cluster.folder / "traffic.jsonl")
    timed = cluster.add_worker(time_scale=0.3, context_tokens=512, max_running=2)
    chance, prompt_tokens, cached_tokens = random.Random(0), 0, 0
    histories = [[{"role": "system", "content": words("system", 80)}] for _ in range(4)]
    for turn in range(30):
        messages = chance.choice(histories)
        messages.append({"role": "user", "content": f"secret {words(turn, 20)}"})
        reply = router.post(CHAT, {"model": "sim", "messages": messages}).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        prompt_tokens += reply["usage"]["prompt_tokens"]
        cached_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert router.process.terminate() == 0
    assert "secret" not in (cluster.folder / "traffic.jsonl").read_text()

    output = follow("how-many-gpus.md", cluster, {"http://gpu1:8000": timed.url})
    assert "Simulated: 30 requests" in output
    assert f"against {cached_tokens / prompt_tokens:.1%} recorded" in output
    assert float(re.search(r"it hit ([\d.]+)%", output)[1]) == pytest.approx(
        100 * cached_tokens / prompt_tokens, abs=1
    )
    assert "predicted from the others" in output
    assert re.search(r"^as given +\d+ ", output, re.M)
    assert (cluster.folder / "plan.svg").read_text().startswith("<svg")
