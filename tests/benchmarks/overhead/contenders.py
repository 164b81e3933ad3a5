"""Starts each router before two workers of its kind, all on loopback."""

import contextlib
import json
import secrets
import shutil
import sys
import time
from pathlib import Path

import psutil

from tests.benchmarks.overhead.peers import installed
from tests.support.cluster import Cluster, Process, Reply, Server, free_port, wait_until
from tests.support.models import shared_model

MODEL = "bench"
CONTEXT_TOKENS = 400_000
# The vocabulary, the template, and keys for config.json.
_MODELS = {
    "qwen3": ("qwen3", "qwen3", {"vocab_size": 151_936}),
    "smollm2": ("smollm2", "smollm2", {"vocab_size": 49_152}),
    "qwen3.6": ("qwen3", "qwen3.6", {"vocab_size": 151_936, "vision_config": {}}),
    "mistral": ("tekken", None, {}),
    "kimi-k3": ("kimi", None, {}),
    "deepseek-v4": ("deepseek-v4", None, {"model_type": "deepseek_v4"}),
}
STEP_S = 0.0066  # of the simulated worker, with a few short streams
_SMG = ("launch", "--backend", "vllm", "--log-level", "warn")

OURS = "warmroute"
WITH_ACCOUNTS = "with accounts"
EVENT_PER_TOKEN = "event per token"
OTHER_TREE = "other checkout"
TOKENIZING = ("smg gRPC", "vllm-router gRPC")
NAMES = (OURS, OTHER_TREE, WITH_ACCOUNTS, *TOKENIZING, "smg characters", "aiohttp proxy")


class Contender(Server):
    def __init__(self, name, port, process):
        super().__init__(f"http://127.0.0.1:{port}")
        self.name = name
        self.process = process
        self._family = [psutil.Process(process.pid)]

    def await_answers(self):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        answers = []

        def serves():
            answers.append(self.post("/v1/chat/completions", body))
            return answers[-1].status == 200

        wait_until(serves, 240, lambda: f"{self.name}: {answers[-1:]}\n{self.process.output()[-2000:]}")
        self._family[1:] = self._family[0].children(recursive=True)

    def cpu_s(self):
        """User and system time of all its threads, from Linux's clock for each process."""
        return sum(time.clock_gettime((~member.pid << 3) | 2) for member in self._family)

    def memory_mb(self):
        return sum(member.memory_info().rss for member in self._family) / 1e6


def _importing_from(tree):
    return {"PYTHONPATH": f"{tree}/router:{tree}/workers"} if tree else {}


class Arena(contextlib.ExitStack):
    """One model's processes, which end with the block."""

    def __init__(self, model_name, context_tokens=CONTEXT_TOKENS):
        super().__init__()
        self.cluster = self.enter_context(Cluster("", served_model_name=MODEL))
        self.folder = self.cluster.folder / model_name
        vocabulary, template, config = _MODELS[model_name]
        shutil.copytree(shared_model(vocabulary, template), self.folder)
        self.cluster.settings.model = str(self.folder)
        self._amend("config.json", max_position_embeddings=context_tokens, **config)
        if (self.folder / "tokenizer_config.json").exists():
            self._amend("tokenizer_config.json", model_max_length=context_tokens)

    def ours(self, workers, *flags, name=OURS, tree=None):
        """With nothing but a model and its workers, as a user would start it, unless `flags` add to that."""
        port = free_port()
        flags = [f"--model={self.folder}", f"--served-model-name={MODEL}", f"--port={port}", *flags]
        flags += [f"--worker={worker.url}" for worker in workers]
        return self._serve(name, port, flags, tree)

    def worker(self, time_scale, tree=None, reply_tokens=50):
        """A checkout gets a worker of its own, since routers refuse workers with another render version."""
        worker = self.cluster.add_worker_process(time_scale=time_scale, environment=_importing_from(tree))
        if reply_tokens:  # otherwise it improvises, and a request's choices differ as real ones do
            worker.script(Reply(text=" word" * reply_tokens, repeat=True))
        return worker

    def ours_before_upstream(self, url, name=OURS, tree=None):
        port, file = free_port(), self.cluster.folder / "warmroute.toml"
        file.write_text(f'[[models]]\nserved_model_name = "{MODEL}"\nupstream = ["{url}/v1"]')
        return self._serve(name, port, [f"--port={port}", f"--config={file}"], tree)

    def litellm(self, url):
        port, file = free_port(), self.cluster.folder / "litellm.yaml"
        upstream = {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": "none"}
        file.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": upstream}]}))
        command = [installed("litellm"), "--config", file, "--host", "127.0.0.1", "--port", port]
        offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
        key = f"sk-{secrets.token_hex(32)}"
        process = self._run([*command, "--telemetry", "False"], offline | {"LITELLM_MASTER_KEY": key})
        peer = Contender("LiteLLM", port, process)
        peer.headers["authorization"] = f"Bearer {key}"
        return peer

    def smg_over_http(self, worker_urls):
        return self._peer(
            "smg characters", [installed("smg"), *_SMG, "--disable-tokenizer-autoload"], worker_urls
        )

    def _serve(self, name, port, flags, tree):
        return Contender(name, port, self.cluster.run("serve", *flags, environment=_importing_from(tree)))

    def with_accounts(self, workers):
        """With a key from the database, its quotas and budget, a price, CORS and a capture."""
        folder, admin = self.cluster.folder, {"x-api-key": "root"}
        flags = [f"--database={folder}/accounts.db", f"--capture={folder}/capture.jsonl", "--admin-key=root"]
        flags += ['--price={"input": 1, "output": 4}', "--cors-origin=https://example.com"]
        router = self.ours(workers, *flags, name=WITH_ACCOUNTS)
        limits = {"requests_per_minute": 10**6, "tokens_per_minute": 10**10, "budget": 10**9}
        wait_until(
            lambda: router.request("PUT", "/admin/tenants/team", limits, admin).status == 200,
            180,
            router.process.output,
        )
        router.headers["x-api-key"] = router.post(
            "/admin/keys", {"tenant": "team", "name": "bench"}, admin
        ).json()["key"]
        return router

    def peers(self, http_workers, step_s):
        smg, vllm_router = installed("smg"), installed("vllm-router")
        http = [worker.url for worker in http_workers]
        grpc = self._grpc_workers(smg.with_name("python"), step_s)
        launch = [smg, *_SMG]
        return [
            self._peer(
                "smg gRPC", [*launch, "--model-path", self.folder, "--tokenizer-cache-enable-l1"], grpc
            ),
            self._peer(
                "vllm-router gRPC",
                [vllm_router, "--log-level", "error"],
                grpc,
                {"VLLM_ROUTER_TOKENIZER": str(self.folder), "VLLM_ROUTER_L1_CACHE": "1"},
            ),
            self.smg_over_http(http),
            self.proxy(http),
        ]

    def _peer(self, name, command, worker_urls, environment=()):
        port = free_port()
        bind = ["--host", "127.0.0.1", "--port", port]
        bind += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        routing = [
            "--policy",
            "cache_aware",
            "--worker-startup-check-interval",
            1,
            "--worker-urls",
            *worker_urls,
        ]
        return Contender(name, port, self._run([*command, *bind, *routing], environment))

    def proxy(self, worker_urls):
        port = free_port()
        process = self._run([sys.executable, Path(__file__).with_name("proxy.py"), port, *worker_urls])
        return Contender("aiohttp proxy", port, process)

    def _grpc_workers(self, python, step_s):
        ports = [free_port(), free_port()]
        process = self._run(
            [python, Path(__file__).with_name("grpc_worker.py"), self.folder, MODEL, step_s, *ports]
        )
        process.wait_until(lambda: "listening" in process.output())
        return [f"grpc://127.0.0.1:{port}" for port in ports]

    def _run(self, command, environment=()):
        log = self.cluster.folder / f"{time.monotonic_ns()}.log"
        process = Process(command, log, {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", **dict(environment)})
        self.callback(process.kill)
        return process

    def _amend(self, name, **keys):
        path = self.folder / name
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | keys))
