"""Models from a hub that answers, half answers or refuses."""

import pytest

from tests.prompt.model.test_checkpoint import refusal
from tests.support.hub import serving_hub
from tests.support.models import TINY_TEMPLATE, tiny_model
from tests.support.rendering import checkpoint_for


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "remote", files={"generation_config.json": {"eos_token_id": 0}})
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda pause_s: None)  # between retries
    with serving_hub(folder, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def assert_whole(model):
    checkpoint = checkpoint_for(model)
    assert (checkpoint.templates, checkpoint.stop_ids) == ({"default": TINY_TEMPLATE}, (0, 2))
    assert checkpoint.files.commit == "a" * 40


@pytest.mark.parametrize("model", ["maker/model", "maker/mirrored"])
def test_a_hub_model_loads_and_then_loads_from_the_cache(hub, model, monkeypatch):
    for answer in (None, (503, ""), (401, "GatedRepo")):
        hub.answer = lambda name, answer=answer: answer
        assert_whole(model)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_whole(model)
    assert "cannot be downloaded" in refusal("maker/other")


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"])
def test_a_file_without_an_answer_is_never_taken_as_absent(hub, file, status):
    hub.answer = lambda name: (status, "") if name == file else None
    for _start in range(2):
        assert str(status) in refusal("maker/model")
    hub.answer = lambda name: None
    assert_whole("maker/model")


def test_offline_a_file_that_the_cache_does_not_know_gets_a_warning(hub, monkeypatch, caplog):
    hub.answer = lambda name: (503, "") if name == "generation_config.json" else None
    refusal("maker/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint_for("maker/model")
    assert "to have no generation_config.json" in caplog.text


def test_files_of_two_commits_are_never_mixed(hub, tmp_path):
    assert_whole("maker/model")
    hub.commits["b" * 40] = tiny_model(tmp_path / "newer", template="Another")
    hub.answer = lambda name: (503, "") if name == "config.json" else None
    assert "two commits" in refusal("maker/model")


def test_what_the_hub_refuses_gets_one_line(hub):
    assert "maker/gated is a gated model" in refusal("maker/gated")
    assert "if it is gated" in refusal("maker/forbidden")
    assert "neither a folder here nor a model on the hub" in refusal("maker/absent")
    assert "has no revision 'v9'" in refusal("maker/model", revision="v9")
