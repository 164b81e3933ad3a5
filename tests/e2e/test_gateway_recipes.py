"""The recipes for a canary, for overflow and for leaving LiteLLM: their files and commands, as written."""

import hashlib
import json
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.e2e.test_fleet_recipes import shell, steps
from tests.support.cluster import Cluster, wait_until
from tests.support.dialects import question
from tests.support.models import tiny_model
from tests.support.postgres import PostgresServer
from tests.support.shared import REPOSITORY
from tests.support.traffic import steady_traffic
from tests.support.upstream import endpoint

SECRETS = {"MASTER_KEY": "sk-the-master-key-of-this-test", "HOSTED_KEY": "their-key"}


class Recipe:
    """Only the checkpoints and the hosts are replaced."""

    def __init__(self, name, cluster, hosted, **options):
        self.text = (REPOSITORY / f"docs/recipes/{name}.md").read_text().replace("\\\n", "")
        self.workers, self.hosted = cluster.add_workers(2, **options), hosted
        config = re.sub(r"Qwen/[\w.-]+", cluster.settings.model, self.block("toml"))
        config = re.sub(r"http://gpu-(\d):8000", lambda found: self.workers[int(found[1]) - 1].url, config)
        self.file = cluster.folder / "warmroute.toml"
        self.config = config.replace("https://api.example.com/v1", hosted.url)
        self.config = self.config.replace("accounts.db", str(cluster.folder / "accounts.db"))
        self.file.write_text(self.config)
        self.router = cluster.serve("--probe-interval-s=0.1", "--config", self.file, environment=SECRETS)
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
        yield lambda name, **options: Recipe(name, cluster, hosted, **options)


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
    with steady_traffic(recipe.router, "coder"):
        recipe.run_curls()
        wait_until(lambda: recipe.router.metric("warmroute_requests_total") > 70)
    half = on_next()
    assert 0 < len(tenth) < 15 < len(half) < 45 and tenth < half
    recipe.workers[1].kill()
    assert on_next() == set()


@pytest.mark.parametrize("addon", [False, True])
def test_the_canarys_rename_fails_no_request_and_keeps_the_cache(follow, addon):
    recipe = follow("canary", addon=addon, events=addon)
    router, text = recipe.router, "Read this with care. " * 100
    canary = recipe.config.replace("next = 1", "next = 0")
    recipe.file.write_text(canary.partition("\n\n")[0].replace("stable", "coder"))
    assert router.post("/admin/reload").json() == {"status": "reloaded"}
    with steady_traffic(router, "coder"):
        before = [recipe.ask("coder", text).headers["x-warmroute-predicted-cached-tokens"] for _ in range(2)]
        recipe.file.write_text(canary)
        recipe.run_curls()
        after = recipe.ask("coder", text).headers
        wait_until(lambda: router.metric("warmroute_requests_total", model="stable") > 40)  # several probes
    assert (after["x-warmroute-model"], after["x-warmroute-predicted-cached-tokens"]) == ("stable", before[1])
    assert int(before[1]) > 300 and "it has restarted" not in router.process.output()


def test_a_reload_warns_of_a_tenant_that_it_shuts_out(follow):
    recipe = follow("canary")
    tenants = "".join(
        f'\n[[tenants]]\nname = "{name}"\nkeys = ["{name}-key"]\nmodels = ["{model}"]\n'
        for name, model in (("legal", "coder"), ("search", "*"))
    )
    for config in (recipe.config.partition("\n\n")[0].replace("stable", "coder"), recipe.config):
        recipe.file.write_text(f'admin_key = "{SECRETS["MASTER_KEY"]}"\n{config}{tenants}')
        reply = recipe.router.post("/admin/reload", None, {"x-api-key": SECRETS["MASTER_KEY"]}).json()
    [warning] = reply["warnings"]
    assert warning.startswith("tenant legal can no longer use coder")
    assert recipe.ask("coder", key="legal-key").status == 403
    wait_until(lambda: warning in recipe.router.process.output())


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


def test_leaving_litellm(follow, tmp_path):
    recipe, keys = follow("from-litellm"), ("sk-ada", "sk-blocked", "sk-expired")
    digests = [hashlib.sha256(key.encode()).hexdigest() for key in keys]
    with PostgresServer() as postgres:
        variables = f"export WARMROUTE_URL={recipe.router.url} DATABASE_URL={postgres.new_database()}"
        _, move, check = steps("from-litellm.md", {"http://127.0.0.1:8000": recipe.router.url})
        # These columns are as LiteLLM 1.108 declares them.
        table = f"""CREATE TABLE "LiteLLM_VerificationToken" (token text, key_alias text, team_id text,
            expires timestamp(3), max_budget float8, rpm_limit bigint, tpm_limit bigint, blocked boolean);
            INSERT INTO "LiteLLM_VerificationToken" VALUES
            ('{digests[0]}', 'Ada, L.', 'search', '2999-01-01 10:00:00.123', 12.5, 600, NULL, NULL),
            ('{digests[1]}', NULL, 'search', NULL, NULL, NULL, NULL, true),
            ('{digests[2]}', NULL, 'search', '2020-01-01', NULL, NULL, NULL, false)"""
        variables += f" CLIENT_KEY=sk-ada TEAM_ID=search MASTER_KEY={SECRETS['MASTER_KEY']}"
        start = f"cd {tmp_path}; {variables}\n"
        shell(f'{start}psql "$DATABASE_URL" -c {shlex.quote(table)}\n{move}')
    names = {entry["model_name"] for entry in yaml.safe_load(recipe.block("yaml"))["model_list"]}
    assert {entry["id"] for entry in json.loads(shell(start + check))["data"]} == names
    assert {recipe.ask(name, key="sk-ada").status for name in ("coder", "hosted", "precise")} == {200}
    assert {recipe.ask("coder", key=key).status for key in keys[1:]} == {401}
    assert [sent["body"].get("temperature") for sent in recipe.hosted.requests] == [None, 0]
