import pytest

from warmroute.api.openai import chat, completions
from warmroute.errors import SetupError
from warmroute.gateway.models.aliases import WeightedAlias
from warmroute.settings import AliasSettings

QUIET = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}}


def filled(parse, body, defaults):
    request = parse(body).request
    WeightedAlias(AliasSettings(name="a", weights={"m": 1}, defaults=defaults)).fill_in(request)
    return request


@pytest.mark.parametrize(
    ("asked", "effort", "arguments"),
    [
        ({}, "none", {"enable_thinking": False}),
        ({"reasoning_effort": "high"}, "high", {}),
        ({"thinking": True}, None, {}),
        ({"chat_template_kwargs": {"thinking": True}}, None, {"thinking": True}),
    ],
)
def test_a_client_that_says_how_to_think_is_spared_every_default_for_it(asked, effort, arguments):
    conversation = filled(chat.parse, {"messages": [{"role": "user", "content": "Hi"}], **asked}, QUIET).input
    assert (conversation.reasoning_effort, conversation.template_arguments) == (
        effort,
        {"tone": "dry", **arguments},
    )


@pytest.mark.parametrize(
    ("asked", "defaults", "cap"),
    [({}, {}, 16), ({}, {"max_tokens": 3}, 3), ({"max_tokens": 16}, {"max_tokens": 3}, 16)],
)
def test_a_default_cap_beats_the_dialect_s_own_and_yields_to_the_client_s(asked, defaults, cap):
    assert filled(completions.parse, {"prompt": "Hi", **asked}, defaults).max_tokens == cap


def test_a_misspelt_default_is_refused():
    with pytest.raises(SetupError, match="temprature"):
        filled(completions.parse, {"prompt": "Hi"}, {"temprature": 0.2})
