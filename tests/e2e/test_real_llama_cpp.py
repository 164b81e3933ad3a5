"""Real llama.cpp as an upstream, with the model that the tests on vLLM use."""

import json
import os
import shutil
import struct
from pathlib import Path

import gguf
import numpy
import pytest
from huggingface_hub import hf_hub_download

from tests.support.cluster import Cluster
from tests.support.dialects import DIALECTS, hear, question
from tests.support.real import REAL_MODEL, running
from tests.support.shared import missing

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

ASKED = "Name three rivers of Europe."


def write_gguf(path):
    config, tokenizer, settings = (
        json.loads(Path(hf_hub_download(REAL_MODEL, f"{name}.json")).read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    controls = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in controls else gguf.TokenType.NORMAL for each in tokens]
    )
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weights in read_bfloat16(hf_hub_download(REAL_MODEL, "model.safetensors")):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight",)),
            weights.astype("f2" if weights.ndim > 1 else "f4"),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_bfloat16(path):
    content = Path(path).read_bytes()
    [header_bytes] = struct.unpack_from("<Q", content)
    for name, entry in json.loads(content[8 : 8 + header_bytes]).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            halves = numpy.frombuffer(content, "<u2", (end - start) // 2, 8 + header_bytes + start)
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    command = os.environ.get("WARMROUTE_LLAMA_SERVER") or shutil.which("llama-server")
    if not command:
        missing("llama-server is not installed (conda-forge's llama.cpp has it)")
    write_gguf(model := tmp_path_factory.mktemp("gguf") / "model.gguf")
    flags = ["-m", model, "--host", "127.0.0.1", "-t", "1", "-c", "512", "-np", "1", "--api-key", "theirs"]
    with (
        running(
            lambda port: [command, *flags, "--port", port],
            2,
            {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
        ) as servers,
        Cluster("") as cluster,
    ):
        (file := cluster.folder / "warmroute.toml").write_text(
            f'[[models]]\nserved_model_name = "sim"\nupstream_api_key = "theirs"\n'
            f"upstream = {[f'{server.url}/v1' for server in servers]}\n"
        )
        router = cluster.serve("--config", file)
        router.process.wait_until(lambda: router.get("/ready").status == 200)
        servers[0].headers["authorization"] = "Bearer theirs"
        yield router, servers[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gets_what_it_says_itself(site, dialect, stream):
    router, server = site
    own_dialect = "completions" if dialect == "completions" else "chat"
    own = hear(
        own_dialect,
        server.post(*question(own_dialect, ASKED, stream=False, max_tokens=8, temperature=0)).body,
    )
    heard = hear(
        dialect, router.post(*question(dialect, ASKED, stream=stream, max_tokens=8, temperature=0)).body
    )
    assert heard == own and len(heard.text) > 8


def test_a_conversation_returns_to_the_server_that_holds_it(site):
    router, _ = site
    for number in range(4):
        messages = [{"role": "user", "content": f"{number}. {ASKED * 8}"}]
        first = router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2})
        messages += [first.json()["choices"][0]["message"], {"role": "user", "content": "More."}]
        second = router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2})
        assert second.headers["x-warmroute-worker"] == first.headers["x-warmroute-worker"]
        assert (
            second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            >= first.json()["usage"]["prompt_tokens"]
        )


def test_its_overflow_is_told_in_the_client_s_words(site):
    answer = site[0].post(*question("messages", ASKED * 200, stream=True))
    assert answer.status == 400 and answer.json()["error"]["message"].endswith("tokens > 512 maximum")
