"""GGUF files that the `gguf` package writes, holding the tiny model's vocabulary."""

import json
import random

import gguf
import pytest
from tokenizers import Tokenizer

from tests.support.awkward_text import awkward_text
from tests.support.models import TINY_MARKERS, TINY_SPECIAL_TOKENS, tiny_model
from tests.support.rendering import checkpoint_for
from warmroute.errors import SetupError
from warmroute.prompt.tokenizers.gguf_header import read_header


def write(path, keys, *, architecture="llama", endianness=gguf.GGUFEndian.LITTLE):
    writer = gguf.GGUFWriter(path, architecture, endianess=endianness)
    for key, value in keys.items():
        if isinstance(value, tuple):
            writer.add_key_value(key, *value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tiny_gguf(folder, other_keys=(), **keys):
    model = json.loads((tiny_model(folder / "tiny") / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3 if token in TINY_SPECIAL_TOKENS else 4 if token in TINY_MARKERS else 1 for token in tokens]
    merges = [" ".join(pair) for pair in model["merges"]]
    defaults = ggml(model="gpt2", pre="qwen2", tokens=tokens, token_type=types, merges=merges, eos_token_id=2)
    return write(folder / "tiny.gguf", defaults | ggml(**keys) | dict(other_keys))


@pytest.mark.parametrize("endianness", gguf.GGUFEndian)
def test_the_header_reads_as_the_gguf_package_reads_it(tmp_path, endianness):
    kinds = [kind for kind in gguf.GGUFValueType if kind.name not in ("STRING", "ARRAY")]
    keys = {kind.name: (-3 if kind.name.startswith(("INT", "FLOAT")) else 1, kind) for kind in kinds}
    keys |= {"text": "é\n世", "texts": ["a", "▁b"], "numbers": [1, -2], "scores": [0.5, -1.0]}
    path = write(tmp_path / "all.gguf", keys, endianness=endianness)
    fields = gguf.GGUFReader(path).fields
    assert read_header(path) == {
        key: f.contents() for key, f in fields.items() if not key.startswith("GGUF.")
    }


def test_ids_equal_those_of_the_tokenizer_it_was_made_from(tmp_path):
    vocabulary = checkpoint_for(tiny_gguf(tmp_path)).vocabulary
    reference = Tokenizer.from_file(str(tmp_path / "tiny/tokenizer.json"))
    rng = random.Random(5)
    for _ in range(100):
        text = awkward_text(rng, (*TINY_SPECIAL_TOKENS, *TINY_MARKERS)).encode("ascii", "ignore").decode()
        assert vocabulary.encode(text) == reference.encode(text).ids
        assert vocabulary.decode(vocabulary.encode(text)) == text
    assert [vocabulary.added_tokens[text].special for text in ("<|im_end|>", "<think>")] == [True, False]


def test_merges_go_by_rank_and_never_by_longest_match(tmp_path):
    keys = ggml(model="gpt2", pre="gpt-2", tokens=["a", "b", "c", "ab", "bc"], merges=["b c", "a b"])
    assert checkpoint_for(write(tmp_path / "ranked.gguf", keys)).vocabulary.encode("abc") == [0, 4]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [*((name, [0, 1]) for name in ("gpt-4o", "llama4", "kanana2", "talkie")), ("llama-bpe", [2])],
)
def test_the_gpt_4o_pattern_splits_at_a_capital_where_llama_3s_does_not(tmp_path, pre, expected):
    keys = ggml(model="gpt2", pre=pre, tokens=["a", "B", "aB"], merges=["a B"])
    assert checkpoint_for(write(tmp_path / "cased.gguf", keys)).vocabulary.encode("aB") == expected


@pytest.mark.parametrize(
    ("architecture", "expected"), [("llama", [4, 7, 2, 4, 4, 7]), ("phi3", [4, 7, 2, 4, 7])]
)
def test_sentence_piece_merges_by_score_and_falls_back_on_bytes(tmp_path, architecture, expected):
    tokens = ["<unk>", "<s>", "<|end|>", "<0x21>", "▁", "a", "▁a", "ab", "b"]
    scores = [0.0, 0.0, 0.0, 0.0, -9.0, -9.0, -2.0, -1.0, -9.0]
    keys = ggml(
        model="llama", tokens=tokens, scores=scores, token_type=[2, 3, 3, 6, *[1] * 5], bos_token_id=1
    )
    vocabulary = checkpoint_for(write(tmp_path / "pieces.gguf", keys, architecture=architecture)).vocabulary
    assert vocabulary.encode("ab<|end|> ab") == expected
    assert (vocabulary.encode("a!"), vocabulary.decode([6, 3]), vocabulary.prefix_ids) == ([6, 3], "a!", (1,))


def test_templates_stop_ids_and_a_bos_of_zero(tmp_path):
    others = {
        "tokenizer.chat_template": "A",
        "tokenizer.chat_template.tool_use": "B",
        "llama.context_length": 512,
    }
    others["tokenizer.chat_templates"] = ["tool_use"]
    path = tiny_gguf(
        tmp_path,
        others,
        bos_token_id=0,
        padding_token_id=0,
        add_bos_token=True,
        eot_token_id=0,
        eom_token_id=4,
    )
    checkpoint = checkpoint_for(path)
    assert checkpoint.templates == {"default": "A", "tool_use": "B"}
    assert (checkpoint.stop_ids, checkpoint.context_tokens, checkpoint.vocabulary.prefix_ids) == (
        (0, 2, 4),
        512,
        (0,),
    )
    assert checkpoint.special_tokens["bos_token"] == checkpoint.special_tokens["pad_token"] == "<|endoftext|>"


def test_another_tokenizer_serves_a_gguf_whose_own_is_refused(tmp_path):
    path = tiny_gguf(tmp_path, pre="new", eot_token_id=1)
    checkpoint = checkpoint_for(path, tokenizer=str(tmp_path / "tiny"))
    assert checkpoint.vocabulary.fingerprint == checkpoint_for(tmp_path / "tiny").vocabulary.fingerprint
    assert checkpoint.stop_ids == (1, 2)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "qwen2-next"}, "tokenizer.ggml.pre 'qwen2-next'"),
        ({"pre": "default"}, "tokenizer.ggml.pre 'default'"),
        ({"model": "llama", "pre": "new"}, "tokenizer.ggml.pre 'new'"),
        ({"pre": None}, "has no tokenizer.ggml.pre"),
        ({"model": "rwkv"}, "tokenizer.ggml.model 'rwkv'"),
        ({"tokens": None}, "has no tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "692 tokens but 1 token types"),
        ({"merges": ["zz qq"]}, "not a usable tokenizer"),
        ({"eos_token_id": 692}, "tokenizer.ggml.eos_token_id"),
        ({"eot_token_id": True}, "tokenizer.ggml.eot_token_id"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(tmp_path, keys, cause):
    with pytest.raises(SetupError, match=cause):
        checkpoint_for(tiny_gguf(tmp_path, **keys))


def test_a_file_cut_anywhere_in_its_header_is_called_truncated(tmp_path):
    path = tiny_gguf(tmp_path)
    whole = path.read_bytes()
    for length in (*range(130), *range(130, len(whole), 997), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(SetupError, match="is truncated"):
            checkpoint_for(path)


def test_a_garbled_header_is_refused_or_read_but_never_crashes(tmp_path):
    path = tiny_gguf(tmp_path)
    whole, rng, refusals = path.read_bytes(), random.Random(6), set()
    for _ in range(150):
        at = rng.choice([rng.randrange(240), len(whole) - rng.randrange(1, 50)])
        path.write_bytes(whole[:at] + bytes([rng.choice([0, 9, 255])]) + whole[at + 1 :])
        try:
            checkpoint_for(path)
        except SetupError as error:
            refusals.add(str(error))
    assert len(refusals) > 3
    assert not any("\n" in message for message in refusals)
