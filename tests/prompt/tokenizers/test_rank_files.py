import base64
import json

import pytest

from tests.support.rendering import checkpoint_for
from warmroute.errors import SetupError
from warmroute.prompt.encoding.encoder import PromptEncoder

TOKENS = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"  "]
SPELLED = [base64.b64encode(token).decode() for token in TOKENS]
LINES = [f"{token} {rank}" for rank, token in enumerate(SPELLED)]
CONTROLS = {"260": {"content": "[EOS]", "special": True}, "262": {"content": "<|open|>"}}


def kimi_folder(folder, *, lines=LINES, model_type="kimi_k3", controls=CONTROLS, **saving):
    (folder / "tiktoken.model").write_text("\n".join(lines), **saving)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": controls, "eos_token": "[EOS]"})
    )
    return folder


def test_a_kimi_folder(tmp_path):
    checkpoint = checkpoint_for(kimi_folder(tmp_path))
    vocabulary = checkpoint.vocabulary
    assert vocabulary.encode("abc<|open|><|reserved_token_261|>") == [97, 256, 262, 261]
    assert (vocabulary.size, checkpoint.stop_ids) == (260 + 256, (260,))
    assert vocabulary.decode([97, 260, 262], skip_special_tokens=True) == "a<|open|>"
    assert [vocabulary.token_text(id_) for id_ in (258, 10, 260, 9999)] == ["Ġa", "Ċ", "[EOS]", ""]
    assert [vocabulary.token_id(text) for text in ("Ġa", "[EOS]", "世")] == [258, 260, None]
    saved_again = kimi_folder(tmp_path, lines=[*reversed(LINES), ""], encoding="utf-8-sig", newline="\r\n")
    assert checkpoint_for(saved_again).vocabulary.fingerprint == vocabulary.fingerprint


@pytest.mark.parametrize(
    ("text", "cuts"),
    [
        ("a" * 25_000, []),
        ("b " + "a" * 50_001, [25_002, 50_002]),
        ("a" * 25_000 + " " * 25_001, [50_000]),
        ("ab " * 130_000 + "a" * 36_000, [400_000, 425_000]),
    ],
    ids=["at the limit", "twice over it", "whitespace", "the count starts again in each window"],
)
def test_kimi_cuts_long_text(tmp_path, text, cuts):
    vocabulary = checkpoint_for(kimi_folder(tmp_path)).vocabulary
    assert vocabulary.forced_cuts(text) == cuts
    encoder = PromptEncoder(vocabulary, frozenset(), cache_bytes=1 << 20, fast=True)
    assert encoder.encode_segments([text]).ids.tolist() == vocabulary.encode(text)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ({"model_type": "other"}, "split pattern is not known"),
        ({"lines": [*LINES, "YQ"]}, "line 261"),
        ({"lines": LINES[:200]}, "is incomplete"),
        ({"lines": [*LINES[:257], *LINES[258:]]}, "is incomplete"),
        ({"controls": {}}, "needs added_tokens_decoder"),
        ({"controls": {"5": {"content": "[EOS]"}}}, "the id 5, a rank"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, folder, cause):
    with pytest.raises(SetupError, match=cause):
        checkpoint_for(kimi_folder(tmp_path, **folder))


def test_a_tekken_file_puts_its_control_tokens_first(tmp_path):
    config = {"pattern": r"\S+|\s+", "default_num_special_tokens": 30, "default_vocab_size": 30 + 257}
    vocab = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(SPELLED)]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    checkpoint = checkpoint_for(tmp_path)
    vocabulary = checkpoint.vocabulary
    assert (checkpoint.special_tokens, checkpoint.stop_ids) == (
        {"bos_token": "<s>", "eos_token": "</s>"},
        (2,),
    )
    assert vocabulary.encode("[INST]ab bc<SPECIAL_29>") == [3, 127, 128, 62, 286, 29]
    assert (vocabulary.prefix_ids, vocabulary.size) == ((1,), 287)
    (tmp_path / "tekken.json").write_text(json.dumps({"vocab": vocab}))
    with pytest.raises(SetupError, match="is not a Tekken file"):
        checkpoint_for(tmp_path)
