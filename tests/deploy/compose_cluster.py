"""A copy of deploy/ that up.sh runs, and conversations that stream through its gateway."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
import threading
import time

from tests.deploy.containers import DEPLOY
from tests.support.cluster import Server, free_port, wait_until

PROJECT = "warmroute-test"
_MOST_REQUESTS = 5000  # of one conversation


class ComposeCluster:
    """Its containers and images have names of their own, since the machine may run a real cluster."""

    def __init__(self, docker, folder):
        self.docker, self.root, self.deploy = docker, folder, folder / "deploy"
        for name in ("deploy", "router", "workers"):
            shutil.copytree(
                DEPLOY.parent / name, folder / name, ignore=shutil.ignore_patterns(".env", "__pycache__")
            )
        for name in ("pyproject.toml", "constraints.txt", ".dockerignore"):
            shutil.copy(DEPLOY.parent / name, folder)
        for path in self.deploy.glob("compose*.yaml"):
            path.write_text(re.sub(r"\b(name|image): warmroute", rf"\1: {PROJECT}", path.read_text()))
        example = self.deploy / ".env.example"
        example.write_text(example.read_text().replace("harmony,mistral", ""))  # they only slow the build
        self.settings = {}

    def start(self, *arguments, **settings):
        self.settings = {
            "WARMROUTE_API_KEY": "client",
            "WARMROUTE_ADMIN_KEY": "the-first-admin-key",
            "WARMROUTE_SERVED_MODEL_NAME": "model",
            "FILES": str(self.root / "files"),
            "GATEWAY_PORT": str(free_port()),
            "GRAFANA_PORT": str(free_port()),
        } | settings
        done = self._up(arguments, self.settings)
        assert done.returncode == 0, done.stdout

    def edit(self, **settings):
        """Changes .env and runs up.sh, as the manual says."""
        self.settings |= settings
        with (self.deploy / ".env").open("a") as file:
            file.writelines(f"{name}='{value}'\n" for name, value in settings.items())
        return self._up([], {})

    def _up(self, arguments, variables):
        command, environment = [self.deploy / "up.sh", *arguments], self.docker.environment | variables
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, env=environment, text=True, timeout=1500, **output)

    def containers(self, service=None):
        """The service of each running container, by its id."""
        label = '{{.ID}} {{.Label "com.docker.compose.service"}}'
        lines = self.docker(
            "ps", "--filter", f"label=com.docker.compose.project={PROJECT}", "--format", label
        )
        return {id_: name for id_, name in map(str.split, lines.splitlines()) if service in (None, name)}

    def remove(self):
        if containers := self.docker("ps", "-aq", "--filter", f"label=com.docker.compose.project={PROJECT}"):
            self.docker("rm", "--force", *containers.split())
        for kind in ("volume", "network"):
            if names := self.docker(
                kind, "ls", "-q", "--filter", f"label=com.docker.compose.project={PROJECT}"
            ):
                self.docker(kind, "rm", *names.split())

    def gateway(self, key="WARMROUTE_API_KEY"):
        return Server(f"http://127.0.0.1:{self.settings['GATEWAY_PORT']}", {"x-api-key": self.settings[key]})

    def workers(self):
        return self.gateway("WARMROUTE_ADMIN_KEY").get("/admin/workers").json()

    def prometheus(self, query):
        [container] = self.containers("prometheus")
        page = self.docker(
            "exec",
            container,
            "wget",
            "-qO-",
            "--post-data",
            f"query={query}",
            "http://127.0.0.1:9090/api/v1/query",
        )
        return json.loads(page)["data"]["result"]


class Traffic:
    """Each conversation resends a long prompt of its own. A reply is whole only if it has all its tokens."""

    def __init__(self, gateway, reply_tokens=100, repeats=200):
        self.usages, self.failures = [], []
        self._gateway, self._reply_tokens, self._repeats = gateway, reply_tokens, repeats
        self._stopping = threading.Event()

    @property
    def cold_count(self):
        return sum(
            each["prompt_tokens_details"]["cached_tokens"] < each["prompt_tokens"] / 2 for each in self.usages
        )

    @contextlib.contextmanager
    def flowing(self, conversations):
        """What is counted begins once each conversation is cached."""
        prompts = [
            f"{number} at {time.time()}. " + "Say more. " * self._repeats for number in range(conversations)
        ]
        threads = [threading.Thread(target=self._talk, args=[prompt]) for prompt in prompts]
        self._begun = threading.Barrier(conversations + 1, action=self.usages.clear)
        for thread in threads:
            thread.start()
        try:
            self._begun.wait(300)
            yield self
            wait_until(lambda: self.failures or len(self.usages) >= conversations)
        finally:
            self._stopping.set()
            for thread in threads:
                thread.join()

    def _talk(self, prompt):
        self._ask(prompt)
        self._begun.wait(300)
        for _ in range(_MOST_REQUESTS):
            self._ask(prompt)
            if self._stopping.wait(0.2):
                return

    def _ask(self, prompt):
        body = {
            "model": "model",
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self._reply_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        try:
            answer = self._gateway.post("/v1/chat/completions", body)
        except (OSError, http.client.HTTPException) as error:
            self.failures.append(repr(error))
            return
        usage = answer.body.endswith(b"[DONE]\n\n") and answer.events()[-1].get("usage")
        if usage and usage["completion_tokens"] == self._reply_tokens:
            self.usages.append(usage)
        else:
            self.failures.append((answer.status, answer.body[-300:]))
