"""The encoder against `tokenizers` itself, on small tokenizers of every shape."""

import functools
import json
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.awkward_text import awkward_text
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.tokenizers import patterns
from warmroute.prompt.tokenizers.gguf_splits import BYTE_LEVEL_RULES
from warmroute.prompt.tokenizers.tokenizer_json import load_definition

CONTROLS = ("<|end|>", "<|end|>x", "<call>", "[TURN]", "<|a, b|>", "<wrap:[TURN]>")
ORDINARY = ("<b>", "\n\n\n", "END")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
MARK_SPACES = normalizers.Replace(" ", "▁")


def splits(*regexes):
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(r), "isolated") for r in regexes), BYTES])


SHAPES = {
    **{
        name: (normalizers.NFC() if rules.nfc else None, splits(*rules.splits))
        for rules, name in {rules: name for name, rules in BYTE_LEVEL_RULES.items()}.items()
    },
    "digits": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "words across spaces": (None, splits(r"[^\n]+|\n")),
    "prepend": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "replace": (MARK_SPACES, None),
    "metaspace first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "metaspace always": (None, pre_tokenizers.Metaspace(prepend_scheme="always", split=True)),
    "lowercase": (normalizers.Lowercase(), pre_tokenizers.Metaspace(prepend_scheme="first")),
}


@functools.cache
def trained(shape):
    """Trained on the same awkward text, so that its merges join whatever its pipeline lets them."""
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SHAPES[shape]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=800, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([awkward_text(rng) for _ in range(200)], trainer)
    return tokenizer.to_str()


def build(shape, tokens=(*CONTROLS, *ORDINARY), **flags):
    tokenizer = Tokenizer.from_str(trained(shape))
    tokenizer.add_tokens([AddedToken(text, **{"normalized": False, **flags}) for text in tokens])
    return tokenizer


def encoder_for(tokenizer, controls=CONTROLS, **options):
    vocabulary = load_definition(json.loads(tokenizer.to_str()), "test", declared_tokens={})
    options = {"cache_bytes": 1 << 20, "fast": False, "window_chars": 1, **options}
    return PromptEncoder(vocabulary, frozenset(controls), **options)


def assert_encodes_as(encoder, tokenizer, texts):
    for text in texts:
        encoded = encoder.encode(text)
        assert encoded.ids.tolist() == json.loads(encoded.ids_json) == tokenizer.encode(text).ids, repr(text)


def texts(count, most_atoms=60):
    rng = random.Random(3)
    return [awkward_text(rng, (*CONTROLS, *ORDINARY), most_atoms) for _ in range(count)]


@pytest.mark.parametrize("shape", SHAPES)
def test_cached_and_fast_ids_equal_the_reference(shape):
    tokenizer = build(shape)
    encoder = encoder_for(tokenizer, fast=True)
    assert_encodes_as(encoder, tokenizer, texts(150))
    assert encoder.fallback_count == 0


@pytest.mark.parametrize("shape", ["qwen35", "prepend", "metaspace first", "words across spaces"])
@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "normalized", "single_word"])
def test_flags_of_added_tokens_act_as_in_the_reference(shape, flag):
    # `tokenizers` itself panics on a token of whitespace that strips whitespace.
    tokenizer = build(shape, (*CONTROLS, "<b>", "END"), **{flag: True})
    assert_encodes_as(encoder_for(tokenizer), tokenizer, texts(150))


def test_tokens_that_are_not_normalized_are_found_first():
    tokenizer = build("gpt-2", ["call>x"])
    tokenizer.add_tokens([AddedToken("<call>", normalized=True)])
    assert_encodes_as(encoder_for(tokenizer), tokenizer, ["a<call>x <call>"])


@pytest.mark.parametrize("shape", ["qwen35", "digits", "prepend", "metaspace first", "words across spaces"])
@pytest.mark.parametrize("window_chars", [1, 4096])
def test_literal_control_strings_merge_with_their_neighbours(shape, window_chars):
    """The oracle knows the template's token, and none of the control tokens that the content spells."""
    whole = build(shape, ("<|turn|>", *ORDINARY, *CONTROLS), rstrip=False)
    oracle = build(shape, ("<|turn|>", *ORDINARY))
    encoder = encoder_for(whole, ("<|turn|>", *CONTROLS), window_chars=window_chars)
    for first, second in zip(texts(100), reversed(texts(100)), strict=True):
        text = f"{first}<|turn|>{second}<|turn|>"
        offsets = [at for at in range(len(text)) if text.startswith(CONTROLS, at)]
        assert encoder.encode(text, offsets).ids.tolist() == oracle.encode(text).ids, repr(text)
        assert_encodes_as(encoder, whole, [text])  # the cache keeps the two readings apart


def test_a_literal_strips_nothing_and_covers_the_control_strings_inside_it():
    encoder = encoder_for(build("qwen35", CONTROLS, lstrip=True, rstrip=True))
    assert (
        encoder.encode("a <wrap:[TURN]> b", [2]).ids.tolist()
        == build("qwen35", ()).encode("a <wrap:[TURN]> b").ids
    )


@pytest.mark.parametrize("shape", ["qwen35", "words across spaces"])
def test_segments_are_each_encoded_alone_as_text(shape):
    plain, encoder = build(shape, ()), encoder_for(build(shape))
    for first, second in zip(texts(50), reversed(texts(50)), strict=True):
        encoder.encode(first)
        encoded = encoder.encode_segments(iter([first, 0, "", second]))
        expected = [*plain.encode(first).ids, 0, *plain.encode(second).ids]
        assert encoded.ids.tolist() == json.loads(encoded.ids_json) == expected
        assert encoder.encode_segments([(first, 0, ""), (second,)]) == encoded


@pytest.mark.parametrize("shape", ["prepend", "metaspace first", "metaspace always"])
def test_a_continuation_has_no_leading_marker(shape):
    tokenizer = build(shape)
    ids = encoder_for(tokenizer).encode_continuation("the <call>")
    assert "".join(map(tokenizer.id_to_token, ids)) == "the▁<call>"
    assert tokenizer.token_to_id("<call>") not in ids


def unigram(*pieces):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), ("<s>", 0.0), *((p, -5.0) for p in pieces)], 0))
    tokenizer.normalizer = normalizers.NFKC()
    return tokenizer


@pytest.mark.parametrize("normalized", [False, True])
def test_a_model_that_makes_a_control_id_from_text_has_it_respelled(normalized):
    tokenizer = unigram("<", "s", ">")
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=normalized)])
    encoder = encoder_for(tokenizer, ["<s>"])
    assert tokenizer.encode("＜s＞").ids == [1]
    assert encoder.encode("＜s＞").ids.tolist() == [2, 3, 4]
    assert encoder.encode("<s><s>", [3]).ids.tolist() == [1, 2, 3, 4]


def test_a_control_token_that_cannot_be_spelled_as_text_is_refused_at_load():
    tokenizer = unigram("§")
    tokenizer.add_special_tokens(["§"])
    with pytest.raises(SetupError, match="cannot spell its control token '§'"):
        encoder_for(tokenizer, ["§"])


def count_fresh_chars(encoder, monkeypatch):
    lengths = []
    encode = encoder._vocabulary.encode_text
    monkeypatch.setattr(encoder._vocabulary, "encode_text", lambda t: lengths.append(len(t)) or encode(t))
    return lengths


@pytest.mark.parametrize(
    ("shape", "glue"), [("qwen35", " "), ("prepend", " "), ("falcon", " "), ("deepseek-llm", "<call>")]
)
def test_a_new_last_line_costs_only_the_last_window(shape, glue, monkeypatch):
    tokenizer = build(shape, CONTROLS[:4])
    encoder = encoder_for(tokenizer, window_chars=4096)
    message = glue.join(f"line {number} of the long message z" for number in range(2000))
    encoder.encode(message + " first ending")
    lengths = count_fresh_chars(encoder, monkeypatch)
    assert_encodes_as(encoder, tokenizer, [message + " second ending"])
    assert 0 < sum(lengths) < 4200


@pytest.mark.parametrize("shape", ["qwen35", "digits", "pixtral", "prepend"])
@pytest.mark.parametrize("letters", ["a", "the", "Routers"])
def test_a_long_word_is_encoded_in_parts_and_gives_the_same_ids(shape, letters, monkeypatch):
    tokenizer = build(shape)
    encoder = encoder_for(tokenizer)
    lengths = count_fresh_chars(encoder, monkeypatch)
    word = "".join(random.Random(4).choices(letters.lower() if shape == "pixtral" else letters, k=30_000))
    assert_encodes_as(encoder, tokenizer, [f"({word}é"])
    assert max(lengths) < 11_000


def test_a_joint_that_a_merge_would_cross_makes_the_word_be_encoded_whole():
    # Each merge outranks the one to its left, so the word's last letters decide all the pairs before them.
    names = [a + b + c for a in "abcdefgh" for b in "ijklmnop" for c in "qrstuvwxyz"][:400]
    vocab = {token: id_ for id_, token in enumerate(dict.fromkeys([*"abcdefghijklmnopqrstuvwxyzZ"]))}
    merges = [*dict.fromkeys((n[0], n[1]) for n in names), *((n[:2], n[2]) for n in names)]
    merges += reversed(list(pairwise(names)))
    vocab |= {left + right: len(vocab) + index for index, (left, right) in enumerate(merges)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = splits(patterns.GPT2)
    words = ["Z" * padding + "".join(names) + "Z" * 2000 for padding in range(7100, 7106)]
    assert_encodes_as(encoder_for(tokenizer), tokenizer, words)


def test_text_that_cannot_be_cut_at_all_has_a_limit():
    with pytest.raises(RequestError, match="the limit is 8388608") as refusal:
        encoder_for(build("gpt-2"), window_chars=4096).encode("é" * (8 << 20) + "é")
    assert refusal.value.fault is Fault.TOO_LARGE


def test_the_cache_keeps_to_its_budget_and_keeps_what_is_in_use(monkeypatch):
    encoder = encoder_for(build("qwen35"), cache_bytes=100_000, window_chars=200)
    favourite = "the same system prompt, " * 50
    encoder.encode(favourite)
    lengths = count_fresh_chars(encoder, monkeypatch)
    for number in range(300):
        encoder.encode(f"conversation {number} says " * 40)
        lengths.clear()
        encoder.encode(favourite)
        assert sum(lengths) < 200
        assert 0 < encoder.cache_bytes_used <= 100_000


def test_threads_share_one_encoder():
    tokenizer = build("qwen35")
    encoder = encoder_for(tokenizer, fast=True, cache_bytes=20_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_encodes_as(encoder, tokenizer, texts(60)), range(4)))
    assert encoder.cache_bytes_used <= 20_000


def with_fast_engine(tokenizer, distort):
    vocabulary = load_definition(json.loads(tokenizer.to_str()), "test", declared_tokens={})
    vocabulary.load_fast_engine = lambda: lambda text: array("I", distort(text, vocabulary.encode_text(text)))
    return PromptEncoder(vocabulary, frozenset(), cache_bytes=1 << 20, fast=True, window_chars=20)


def test_a_fast_engine_that_differs_at_load_is_not_used(caplog):
    encoder = with_fast_engine(build("qwen35"), lambda text, ids: ids[:-1] if "\r\n" in text else ids)
    assert encoder.engine == "tokenizers"
    assert "its ids differ" in caplog.text


@pytest.mark.parametrize("fault", [lambda ids: ids[::-1], lambda ids: 1 / 0])
def test_a_fast_engine_that_differs_in_service_is_dropped_with_its_cache(fault, caplog):
    tokenizer = build("qwen35")
    encoder = with_fast_engine(tokenizer, lambda text, ids: fault(ids) if "secret" in text else ids)
    assert_encodes_as(encoder, tokenizer, ["a first request is checked"])
    assert encoder.engine == "fastokens"
    # Its first windows pass unchecked, and must not reach the reply once a later one is caught.
    prompt = " ".join(f"secret {number}" for number in range(3000))
    assert_encodes_as(encoder, tokenizer, [prompt, prompt])
    assert (encoder.engine, encoder.fallback_count) == ("tokenizers", 1)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "secret" not in caplog.text


@pytest.mark.parametrize("shape", SHAPES)
def test_pure_text_is_cut_and_long_runs_are_parted_without_changing_ids(shape):
    rng, tokenizer = random.Random(shape), build(shape, ())
    encoder = encoder_for(tokenizer, window_chars=1 << 20)
    edges = ["", "a", "!", "!\n", "\n", " ", "\t", "/", " \n", "'s", "1", "\n/!"]
    runs = ["".join(rng.choices(unit, k=17_000)) for unit in (" ", "\n", "\t", "!?<|", "ab1<|>'_\t｜")]
    cases = [
        rng.choice(edges) + run + rng.choice(edges) + rng.choice(edges) for run in runs for _ in range(2)
    ]
    cases += ["".join(rng.choices(unit, k=8300)) for unit in ("123", "123aFs'")]
    assert_encodes_as(encoder, tokenizer, [*cases, awkward_text(rng, (), 60) * 150])


@pytest.mark.parametrize("unit", [" ", "\n", "!?", "<|end|>", "7", "c0ffee"])
def test_the_engine_never_gets_a_long_run_whole(unit, monkeypatch):
    encoder = encoder_for(build("qwen35", CONTROLS), window_chars=4096)
    lengths = count_fresh_chars(encoder, monkeypatch)
    text = unit * (40_000 // len(unit))
    encoder.encode(text, range(0, len(text), len(unit)) if unit in CONTROLS else ())
    assert max(lengths) < 11_000
