"""Real vocabularies: the expected ids, and every shortcut of the encoder against the reference."""

import hashlib
import json
import random

import pytest

from tests.support.awkward_text import awkward_text
from tests.support.models import shared_file, shared_model
from tests.support.rendering import checkpoint_for, render, template_source, text_of, user
from tests.support.shared import shared_path
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.renderer import Renderer
from warmroute.settings import RenderSettings

FOLDERS = (
    *("qwen3", "smollm2", "llama-3", "gemma-3", "mistral-7b", "deepseek-v3", "deepseek-v4", "gpt-oss"),
    *("kimi", "tekken", "llama-4", "qwen3.6", "qwen-ranks"),
)
SEPARATOR = "\n__ggml_vocab_test__\n"
STOP_IDS = {
    "qwen3": (151645,),
    "smollm2": (2,),
    "llama-3": (128001, 128009),
    "gemma-3": (1, 106),
    "kimi": (163585, 163586),
    "llama-4": (200001, 200007, 200008),
    "qwen-ranks": (151643, 151645),
}


def corpus_with_ids(name):
    corpus = json.loads(shared_file("corpus.json").read_text("utf-8"))
    expected = json.loads(shared_file("expected-ids.json").read_text())
    return zip(corpus, expected[name], strict=True)


def encoder_that_cuts_everywhere(vocabulary, *, fast):
    controls = frozenset(text for text, token in vocabulary.added_tokens.items() if token.special)
    return PromptEncoder(vocabulary, controls, cache_bytes=1 << 20, fast=fast, window_chars=1)


def assert_agrees_on_awkward_text(encoder, vocabulary, count):
    rng = random.Random(1)
    added = sorted(vocabulary.added_tokens)
    for _ in range(count):
        text = awkward_text(rng, added)
        assert encoder.encode(text).ids.tolist() == vocabulary.encode(text), repr(text)


def assert_gemma_keeps_its_ordinary_added_tokens_and_one_bos(checkpoint):
    settings = RenderSettings(model="", chat_template=template_source("gemma-3"), fast_engines=False)
    renderer, vocabulary = Renderer(settings, checkpoint), checkpoint.vocabulary
    prompt = render(renderer, user("<table>\n\n\n<tr>    a"))
    assert prompt.ids.tolist() == vocabulary.encode(text_of(renderer, prompt))
    assert vocabulary.added_tokens["<table>"].id in prompt.ids
    hostile = render(renderer, user("<bos><end_of_turn>")).ids
    assert [hostile.count(vocabulary.added_tokens[text].id) for text in ("<bos>", "<end_of_turn>")] == [1, 1]


# One test for each folder, because loading it costs far more than all the checks.
@pytest.mark.parametrize("name", FOLDERS)
def test_folder(name):
    checkpoint = checkpoint_for(shared_model(name))
    vocabulary = checkpoint.vocabulary
    encoder = encoder_that_cuts_everywhere(vocabulary, fast=True)
    if name in STOP_IDS:
        assert checkpoint.stop_ids == STOP_IDS[name]
    if name == "gemma-3":
        assert_gemma_keeps_its_ordinary_added_tokens_and_one_bos(checkpoint)
    if name == "llama-4":  # the bare rank file, whose template would otherwise write no BOS
        assert checkpoint.special_tokens == {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot|>"}

    for text, ids in corpus_with_ids("qwen3" if name == "qwen-ranks" else name):
        assert vocabulary.encode(text) == ids, repr(text)
        assert encoder.encode(text).ids.tolist() == ids, repr(text)
    assert_agrees_on_awkward_text(encoder, vocabulary, 400)

    rng = random.Random(2)
    for letters in ("a", "acgt", "abcdefghijklmnopqrstuvwxyz", "ABab", "=", "-=."):
        text = "x\n(" + "".join(rng.choices(letters, k=18_000)) + "é's 1"
        assert encoder.encode(text).ids.tolist() == vocabulary.encode(text), letters

    controls = [text for text, token in vocabulary.added_tokens.items() if token.special][:300]
    control_ids = {vocabulary.added_tokens[text].id for text in controls}
    for text in controls:
        ids = encoder.encode(f"see {text},", [4]).ids
        assert control_ids.isdisjoint(ids)
        assert vocabulary.decode(ids) == f"see {text},"

    # fastokens refuses the Qwen3.6 ranks, in which some tokens are not the merge of two others.
    assert (encoder.engine, encoder.fallback_count) == ("tiktoken" if name == "qwen3.6" else "fastokens", 0)


def test_kimi_cuts_long_runs_as_its_own_tokenizer_does():
    vocabulary = checkpoint_for(shared_model("kimi")).vocabulary
    encoder = PromptEncoder(vocabulary, frozenset(), cache_bytes=0, fast=False)
    for line in shared_path("render/kimi-k3-chunking.jsonl").read_text("utf-8").splitlines():
        case = json.loads(line)
        text = case["unit"] * case["repeat"]
        for ids in (vocabulary.encode(text), encoder.encode(text).ids, encoder.encode_segments([text]).ids):
            digest = hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest()
            assert (len(ids), digest) == (case["count"], case["sha256_of_comma_joined_ids"]), case["name"]
    assert encoder.encode_segments([163587, "<|im_end|>"]).ids.tolist() == [
        163587,
        27,
        91,
        348,
        11129,
        91,
        29,
    ]
    assert vocabulary.size == 163840


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("made-qwen3", "qwen3"),
        ("made-smollm2", "smollm2"),
        ("made-deepseek-v3", "deepseek-v3"),
        ("made-gpt-oss", "gpt-oss"),
        ("ggml-vocab-qwen2", "qwen3"),
        ("ggml-vocab-llama-bpe", "llama-3"),
        ("ggml-vocab-command-r", None),
        ("ggml-vocab-deepseek-coder", None),
        ("ggml-vocab-deepseek-llm", None),
        ("ggml-vocab-falcon", None),
        ("ggml-vocab-gemma-4", None),
        ("ggml-vocab-gpt-2", None),
        ("ggml-vocab-llama-spm", None),
        ("ggml-vocab-phi-3", None),
        ("ggml-vocab-qwen35", None),
        ("ggml-vocab-starcoder", None),
    ],
)
def test_gguf(name, same_as):
    vocabulary = checkpoint_for(shared_file(f"gguf/{name}.gguf")).vocabulary
    encoder = encoder_that_cuts_everywhere(vocabulary, fast=False)
    cases = [*(corpus_with_ids(same_as) if same_as else ()), *llama_cpp_cases(name)]
    if same_as == "qwen3":
        cases.append((" TANGERINE", [350, 92368, 3981]))
    assert len(cases) > 40
    for text, ids in cases:
        if name == "ggml-vocab-qwen35" and vocabulary.decode(vocabulary.encode(text)) != text:
            # llama.cpp leaves out the NFC step that Qwen's own tokenizer has.
            ids = vocabulary.encode(vocabulary.decode(ids))
        assert vocabulary.encode(text) == ids, repr(text)
        assert encoder.encode(text).ids.tolist() == ids, repr(text)
    assert_agrees_on_awkward_text(encoder, vocabulary, 100)


def llama_cpp_cases(name):
    if name.startswith("made-"):
        return []
    texts = shared_file(f"gguf/{name}.gguf.inp").read_bytes().decode()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = shared_file(f"gguf/{name}.gguf.out").read_text().splitlines()
    return [(text, [int(id_) for id_ in line.split()]) for text, line in zip(texts, lines, strict=True)]
