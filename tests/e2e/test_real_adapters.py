"""An adapter of random weights on real vLLM, which by itself serves old KV to new weights."""

import json
import random
import struct
from array import array

import pytest

from tests.support.cluster import WARMROUTE
from tests.support.real import BLOCK_TOKENS, REAL_MODEL, running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

LAYERS, WIDTH, RANK = 30, 576, 8
PROMPT = random.Random(0).choices(range(300, 20000), k=100)
FLAGS = [
    *("--enable-lora", f"--max-lora-rank={RANK}", "--dtype=bfloat16", "--enforce-eager"),
    *("--max-model-len=256", f"--block-size={BLOCK_TOKENS}", "--num-gpu-blocks-override=33"),
    "--gpu-memory-utilization=0.2",
]


def write_adapter(folder, seed):
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    rng, header, data = random.Random(seed), {}, b""
    for layer in range(LAYERS):
        for part, shape in (("A", [RANK, WIDTH]), ("B", [WIDTH, RANK])):
            weights = array("f", (rng.gauss(0, 0.1) for _ in range(RANK * WIDTH))).tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{part}.weight"
            header[name] = {
                "dtype": "F32",
                "shape": shape,
                "data_offsets": [len(data), len(data) + len(weights)],
            }
            data += weights
    encoded = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def complete(router, model, **fields):
    """The first token's logprobs, and the cached tokens."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 3}
    answer = router.post("/v1/completions", body | fields)
    assert answer.status == 200 and answer.json()["model"] == model, answer.body
    cached_tokens = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert int(answer.headers["x-warmroute-predicted-cached-tokens"]) == cached_tokens
    return answer.json()["choices"][0]["logprobs"]["top_logprobs"][0], cached_tokens


def test_new_weights_at_the_same_name_and_path_never_hit_old_kv(real_cluster, tmp_path):
    command = [*WARMROUTE, "worker", f"--model={REAL_MODEL}", f"--vllm={vllm_command()}"]
    with running(lambda port: [*command, f"--port={port}", "--", *FLAGS], 1) as (worker,):
        router = real_cluster.add_router(workers=[worker])
        blue = {"name": "blue", "path": str(tmp_path)}
        refused = router.post("/admin/adapters", blue)
        assert refused.status == 400 and "No adapter found" in refused.json()["error"]["message"]
        assert router.get("/admin/adapters").json() == []

        base, _ = complete(router, REAL_MODEL)
        seen = [base]
        for seed in (1, 2):
            write_adapter(tmp_path, seed)
            assert router.post("/admin/adapters", blue).status == 200
            logprobs, cached_tokens = complete(router, "blue")
            assert cached_tokens == 0 and logprobs not in seen
            assert complete(router, "blue", cache_salt="fresh") == (pytest.approx(logprobs, abs=1e-3), 0)
            assert complete(router, "blue")[1] == len(PROMPT) // BLOCK_TOKENS * BLOCK_TOKENS
            seen.append(logprobs)

        assert router.request("DELETE", "/admin/adapters", blue).status == 200
        assert [card["id"] for card in worker.get("/v1/models").json()["data"]] == [REAL_MODEL]
