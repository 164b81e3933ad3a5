"""Model folders and hub repositories, as people have them."""

import json

import pytest
from tokenizers import Tokenizer, processors

from tests.support.models import TINY_TEMPLATE, tiny_model
from tests.support.rendering import checkpoint_for
from warmroute.errors import SetupError

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2104556\n"


def refusal(model, **settings):
    with pytest.raises(SetupError) as caught:
        checkpoint_for(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_tokenizer(folder, change):
    definition = json.loads((folder / "tokenizer.json").read_text())
    change(definition)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": None}, None, (2,)),
        ({"eos_token_id": 0}, None, (0, 2)),
        ({"eos_token_id": []}, {"eos_token_id": None}, (2,)),
        ({"eos_token_id": [5, 1]}, {"eos_token_id": [7, 0]}, (0, 1, 2, 5, 7)),
        ({"eos_token_id": 3, "text_config": {"eos_token_id": 4}}, {}, (2, 3, 4)),
    ],
)
def test_stop_ids_are_the_union_of_all_sources(tmp_path, config, generation, expected):
    assert (
        checkpoint_for(
            tiny_model(tmp_path, config=config, files={"generation_config.json": generation})
        ).stop_ids
        == expected
    )


@pytest.mark.parametrize("value", [True, [2, False], -1, 692, [2, 10**6], "2", 2.0, [[2]]])
@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("config.json", "eos_token_id"),
        ("config.json", "text_config.eos_token_id"),
        ("generation_config.json", "eos_token_id"),
    ],
)
def test_a_bad_stop_id_is_refused_with_its_file_and_key(tmp_path, value, file, key):
    content = {"text_config": {"eos_token_id": value}} if "." in key else {key: value}
    assert refusal(tiny_model(tmp_path, files={file: content})).startswith(
        f"{file} of {tmp_path}: {key} holds"
    )


def test_the_tokenizers_stop_token(tmp_path):
    as_object = {"eos_token": {"__type": "AddedToken", "content": "<|endoftext|>"}}
    assert checkpoint_for(tiny_model(tmp_path, tokenizer_config=as_object)).stop_ids == (0, 2)
    assert (
        checkpoint_for(
            tiny_model(tmp_path, tokenizer_config={"eos_token": None}, config={"eos_token_id": []})
        ).stop_ids
        == ()
    )
    assert "eos_token '</s>' is not in the vocabulary" in refusal(
        tiny_model(tmp_path, tokenizer_config={"eos_token": "</s>"})
    )


def test_where_templates_come_from(tmp_path):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    assert checkpoint_for(tiny_model(tmp_path, template=None)).templates == {}
    assert checkpoint_for(
        tiny_model(tmp_path, template=None, tokenizer_config={"chat_template": "A"})
    ).templates == {"default": "A"}
    in_list = tiny_model(tmp_path, template=None, tokenizer_config={"chat_template": named})
    assert checkpoint_for(in_list).templates == {"default": "A", "tool_use": "B"}
    (tmp_path / "chat_template.json").write_text('{"chat_template": "P"}')
    assert checkpoint_for(tmp_path).processor_template == "P"
    files = {"additional_chat_templates/rag.jinja": "D"}
    in_files = tiny_model(tmp_path, template="C", tokenizer_config={"chat_template": named}, files=files)
    assert checkpoint_for(in_files).templates == {"default": "C", "rag": "D"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"max_position_embeddings": None}, None),
        ({"text_config": {"max_position_embeddings": 4096}}, 4096),
        (
            {
                "max_position_embeddings": 40960,
                "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
            },
            131072,
        ),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 131072),
    ],
)
def test_context_length(tmp_path, config, expected):
    assert checkpoint_for(tiny_model(tmp_path, config=config)).context_tokens == expected


def test_added_and_special_tokens_agree_with_transformers(tmp_path):
    from transformers import AutoTokenizer

    declared = {"2": {"content": "<|im_end|>", "special": True, "rstrip": True, "normalized": False}}
    declared["692"] = {"content": "<|late|>", "special": True, "normalized": False}
    overrides = {"added_tokens_decoder": declared, "bos_token": "hello", "add_bos_token": True}
    folder = tiny_model(tmp_path, tokenizer_config=overrides, config={"vocab_size": 700})
    ours, theirs = checkpoint_for(folder), AutoTokenizer.from_pretrained(folder)
    text = "Othello<|im_end|>\n <|late|> x"
    assert ours.special_tokens == theirs.special_tokens_map
    assert [*ours.vocabulary.prefix_ids, *ours.vocabulary.encode(text)] == theirs.encode(text)


def test_what_the_post_processor_adds_is_kept_apart(tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny_model(tmp_path) / "tokenizer.json"))
    expected = tokenizer.encode("hello world again").ids
    tokenizer.post_processor = processors.TemplateProcessing("B $A E", special_tokens=[("B", 0), ("E", 2)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = checkpoint_for(tmp_path).vocabulary
    assert (vocabulary.prefix_ids, vocabulary.encode("hello world again"), vocabulary.suffix_ids) == (
        (0,),
        expected,
        (2,),
    )


def test_no_id_lies_outside_the_models_vocabulary(tmp_path):
    declared = {"added_tokens_decoder": {"692": {"content": "<image>", "special": True}}}
    vocabulary = checkpoint_for(tiny_model(tmp_path, tokenizer_config=declared)).vocabulary
    assert max(vocabulary.encode("<image>")) < vocabulary.size == 692
    assert vocabulary.dropped_tokens == {"<image>"}
    assert "another model's tokenizer" in refusal(tiny_model(tmp_path, config={"vocab_size": 600}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    original = checkpoint_for(tiny_model(tmp_path / "original"))
    folder = tiny_model(tmp_path / "saved again")
    for path in folder.iterdir():
        text = path.read_text("utf-8")
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent="\t", sort_keys=True, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    saved = checkpoint_for(folder)
    assert saved.vocabulary.fingerprint == original.vocabulary.fingerprint
    assert (saved.templates, saved.stop_ids) == ({"default": TINY_TEMPLATE}, (2,))


def as_an_older_release_wrote_it(definition):
    model = definition["model"]
    model["merges"] = [" ".join(pair) for pair in model["merges"]]
    model["continuing_subword_prefix"] = ""
    del model["ignore_merges"], model["byte_fallback"]
    definition["normalizer"] = {"type": "Sequence", "normalizers": []}
    definition["pre_tokenizer"]["pretokenizers"][1]["trim_offsets"] = False


def test_the_fingerprint_is_stable(tmp_path):
    """Routers and workers of different releases compare it, so the value itself is pinned."""
    assert checkpoint_for(tiny_model(tmp_path)).vocabulary.fingerprint[:16] == "4c1384a1fc88d3a9"
    assert (
        checkpoint_for(edit_tokenizer(tmp_path, as_an_older_release_wrote_it)).vocabulary.fingerprint[:16]
        == "4c1384a1fc88d3a9"
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["model"]["merges"].reverse(),
        lambda d: d["model"].update(ignore_merges=True),
        lambda d: d["model"]["vocab"].update(a=d["model"]["vocab"]["b"], b=d["model"]["vocab"]["a"]),
        lambda d: d["added_tokens"][2].update(rstrip=True),
        lambda d: d["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+"),
        lambda d: d.update(normalizer={"type": "NFC"}),
    ],
)
def test_the_fingerprint_follows_all_that_decides_ids(tmp_path, change):
    before = checkpoint_for(tiny_model(tmp_path)).vocabulary.fingerprint
    assert checkpoint_for(edit_tokenizer(tmp_path, change)).vocabulary.fingerprint != before


def test_the_tokenizer_may_come_from_another_folder_or_file(tmp_path):
    model = tiny_model(tmp_path / "model", config={"vocab_size": 800, "eos_token_id": 1})
    other = tiny_model(tmp_path / "other", words=["tangerine"], template="T")
    for tokenizer in (other, other / "tokenizer.json"):
        checkpoint = checkpoint_for(model, tokenizer=str(tokenizer))
        assert len(checkpoint.vocabulary.encode(" tangerine")) == 1
        assert (checkpoint.templates, checkpoint.stop_ids) == ({"default": "T"}, (1, 2))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", '{"model": {"vocab": {"a"', "not valid JSON"),
        ("tokenizer.json", "", "not valid JSON"),
        ("tokenizer.json", "{}", "it has no 'model'"),
        ("tokenizer.json", {"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "not a usable tokenizer"),
        ("chat_template.jinja", "", "is empty"),
        ("config.json", [], "must hold a JSON object"),
        ("tokenizer_config.json", {"chat_template": 7}, "chat_template"),
        ("tokenizer_config.json", {"added_tokens_decoder": ["x"]}, "added_tokens_decoder"),
        (
            "tokenizer_config.json",
            {"added_tokens_decoder": {"9": {"content": "<x>"}}},
            "do not belong together",
        ),
    ],
)
def test_a_broken_file_gets_one_line_that_names_the_cause(tmp_path, name, content, cause):
    message = refusal(tiny_model(tmp_path, template=None, files={name: content}))
    assert cause in message
    assert str(tmp_path) in message


def test_missing_files(tmp_path):
    assert "is not a folder, a file or a hub id" in refusal(tmp_path / "absent")
    assert "is not a folder, a file or a hub id" in refusal("absent.gguf")
    assert "has no tokenizer.json" in refusal(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\xff")
    assert "is a SentencePiece model" in refusal(tmp_path)
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "blobs/absent")
    assert "cannot read" in refusal(tmp_path)
