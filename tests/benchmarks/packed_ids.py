"""What a long prompt costs real vLLM's HTTP server, with its ids as JSON and packed.

    python -m tests.benchmarks.packed_ids

The model is one small layer of random weights with a short attention window, so that a CPU can compute the
prompt. The HTTP server's work does not depend on the model.
"""

import json
import random
import statistics
import tempfile
import time
from array import array

import psutil

from tests.support.cluster import WARMROUTE
from tests.support.models import tiny_model
from tests.support.real import running, vllm_command
from warmroute_workers.vllm.addon import PACKED, PACKED_IDS_HEADER

TOKENS, VOCABULARY = 140_000, 150_000
ROUNDS, REQUESTS = 5, 10
CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": TOKENS + 1000,
    "sliding_window": 64,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def forms(ids):
    def body(value):
        messages = [{"role": "user", "content": "Hi"}]
        fields = {"messages": messages, "max_tokens": 1, "kv_transfer_params": {"prompt_token_ids": value}}
        return json.dumps(fields | {"stream": True}, separators=(",", ":")).encode()

    return {
        "JSON": (body(ids), {}),
        "packed": (array("I", ids).tobytes() + body(PACKED), {PACKED_IDS_HEADER: str(len(ids))}),
    }


def measure(worker, process, body, headers):
    cpu_s, wall_s = sum(process.cpu_times()[:2]), time.perf_counter()
    for _ in range(REQUESTS):
        answer = worker.post("/v1/chat/completions", body, headers)
        assert answer.events()[-1]["choices"][0]["finish_reason"], answer.body
    return (sum(process.cpu_times()[:2]) - cpu_s) / REQUESTS, (time.perf_counter() - wall_s) / REQUESTS


def main():
    requests = forms(random.Random(0).choices(range(10, VOCABULARY), k=TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(folder, config=CONFIG)
        command = [*WARMROUTE, "worker", f"--model={model}", f"--vllm={vllm_command()}"]
        with running(lambda port: [*command, f"--port={port}", "--", "--load-format=dummy"], 1) as [worker]:
            [server] = psutil.Process(worker.process.pid).children()
            measure(worker, server, *requests["JSON"])  # fills the cache
            rounds = [
                {name: measure(worker, server, *form) for name, form in requests.items()}
                for _ in range(ROUNDS)
            ]
    for name in requests:
        cpu_s, wall_s = (statistics.median(each[name][at] for each in rounds) for at in (0, 1))
        print(f"{name}: {cpu_s * 1000:.1f} ms of the HTTP server's CPU, {wall_s * 1000:.0f} ms to the answer")


if __name__ == "__main__":
    main()
