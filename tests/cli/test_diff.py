import json

import pytest
from click.testing import CliRunner

from tests.support.models import tiny_model
from tests.support.rendering import TOOL, assistant, system, user
from warmroute.cli.diff import command
from warmroute.errors import SetupError

HISTORY = [
    system("Be brief."),
    user("What is the weather in the city?"),
    assistant("The answer is long."),
    user("Why?"),
]
CHAT = {"messages": HISTORY}
EDITED = {"messages": [*HISTORY[:2], assistant("The answer is short."), HISTORY[3]]}


@pytest.fixture
def diff(tmp_path):
    def run(a, b, *, with_model=True):
        for name, body in (("a.json", a), ("b.json", b)):
            (tmp_path / name).write_text(json.dumps(body, indent=2))
        flags = ["--model", str(tiny_model(tmp_path / "model"))] if with_model else []
        files = [str(tmp_path / "a.json"), str(tmp_path / "b.json")]
        return CliRunner().invoke(command, [*flags, *files], catch_exceptions=False).stdout

    return run


def test_it_names_the_token_and_the_message(diff):
    output = diff(CHAT, EDITED)
    assert "in B's message 2 (assistant)" in output
    assert "A has  ' long." in output
    assert "B has  ' short." in output


def test_the_dialects_are_told_apart(diff):
    anthropic = {"system": "Be brief.", "messages": HISTORY[1:], "cache_salt": "other"}
    assert "identical" in diff(CHAT, {"instructions": "Be brief.", "input": HISTORY[1:]})
    assert "identical" in (output := diff(CHAT, anthropic))
    assert "cache_salt differs" in output


def test_a_longer_conversation_extends_the_shorter(diff):
    assert "B extends A" in diff({"messages": HISTORY[:2]}, CHAT)


def test_without_a_model_it_compares_the_requests(diff):
    assert diff(CHAT, EDITED, with_model=False).startswith("The requests differ in message 2 (assistant)")
    assert "differ in tools" in diff(CHAT, CHAT | {"tools": [TOOL]}, with_model=False)


def test_a_bad_request_is_named(diff):
    with pytest.raises(SetupError, match=r"b\.json: .*king"):
        diff(CHAT, {"messages": [{"role": "king"}]})
