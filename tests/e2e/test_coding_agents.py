"""The recipe for coding agents, with the official SDKs in the place of the agents."""

import re
import shlex
import subprocess
import tomllib

import anthropic
import httpx2
import openai

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.shared import REPOSITORY


def test_the_recipes_settings_reach_the_model(tmp_path, monkeypatch):
    page = (REPOSITORY / "docs/recipes/coding-agents.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^\$ warmroute serve (.*)", page, re.MULTILINE)[1])
    flags = list(zip(words[::2], words[1::2], strict=True))
    with Cluster(tiny_model(tmp_path), served_model_name=dict(flags)["--served-model-name"]) as cluster:
        worker = cluster.add_worker(context_tokens=40960)
        own = [f"{name}={value}" for name, value in flags if name in ("--alias", "--api-key")]
        page = page.replace("http://127.0.0.1:8000", cluster.add_router(*own, admin_key="admin").url)
        curl = shlex.split(re.search(r"^\$ (curl .*)", page, re.MULTILINE)[1])
        assert b'"max_model_len":40960' in subprocess.check_output([*curl, "--fail", "--noproxy", "*"])
        variables = dict(re.findall(r"^\$ (?:export )?([A-Z_]+)=(\S+)", page, re.MULTILINE))
        monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        worker.script("one", "all", "yes")

        claude = anthropic.Anthropic(
            base_url=variables["ANTHROPIC_BASE_URL"], http_client=httpx2.Client(trust_env=False)
        )
        hello = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 99}
        replies = [
            claude.messages.create(model=name, **hello) for name in (variables["ANTHROPIC_MODEL"], "claude-x")
        ]
        assert [reply.content[0].text for reply in replies] == ["one", "all"]

        config = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
        provider = config["model_providers"][config["model_provider"]]
        codex = openai.OpenAI(base_url=provider["base_url"], api_key=variables[provider["env_key"]])
        with codex.responses.connect(websocket_connection_options={"proxy": None}) as connection:
            connection.response.create(model=config["model"], input="hello", store=False)
            last = next(event for event in connection if event.type in ("response.completed", "error"))
        assert last.response.output_text == "yes"
