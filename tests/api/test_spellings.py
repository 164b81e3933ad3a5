"""What a request can say in several ways means the same in each."""

import base64

import pytest

from tests.api.streams import HI, arguments, call, end, event, play, text
from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, completions, responses
from warmroute.errors import RequestError

NAMED = {"type": "function", "function": {"name": "read"}}
SOUP = base64.b64encode(b"Soup 4").decode()
PRICE = {"type": "text", "text": "Price?"}


def in_each_dialect(**fields):
    return [
        chat.parse({"messages": HI, "tools": [NAMED], **fields}).request,
        messages.parse({"messages": HI, "max_tokens": 9, "tools": [{"name": "read"}], **fields}).request,
        responses.parse({"input": HI, "tools": [{"type": "function", "name": "read"}], **fields}, []).request,
    ]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((spelling, "auto") for spelling in ("auto", {"type": "auto"})),
        *((spelling, "none") for spelling in ("none", {"type": "none"})),
        *((spelling, "required") for spelling in ("required", "any", {"type": "any"}, {"type": "required"})),
        *(
            (each, NAMED)
            for each in (NAMED, {"type": "function", "name": "read"}, {"type": "tool", "name": "read"})
        ),
    ],
)
def test_a_tool_choice(given, meant):
    assert [request.input.tool_choice for request in in_each_dialect(tool_choice=given)] == [meant] * 3


def test_allowed_tools_with_the_mode_none():
    listed = {"mode": "none", "tools": [NAMED]}
    for choice in ({"type": "allowed_tools", **listed}, {"type": "allowed_tools", "allowed_tools": listed}):
        assert (
            chat.parse({"messages": HI, "tools": [NAMED], "tool_choice": choice}).request.input.tool_choice
            == "none"
        )


@pytest.mark.parametrize("listed", [{"mode": "none", "tools": [NAMED]}, {"tools": [{"type": "web_search"}]}])
def test_a_list_that_allows_nothing_lets_no_call_through(listed):
    fields = {"tool_choice": {"type": "allowed_tools", **listed}, "stream": True}
    for parsed in (
        chat.parse({"messages": HI, "tools": [NAMED], **fields}),
        responses.parse({"input": HI, "tools": [{"type": "function", "name": "read"}], **fields}, []),
    ):
        with pytest.raises(RequestError, match="not allow"):
            play(parsed, [call(0, "read", None), arguments(0, "{}"), end("tool_calls")])


def test_a_call_is_held_back_until_it_has_a_name():
    choice = {"type": "allowed_tools", "tools": [NAMED]}
    parsed = chat.parse({"messages": HI, "tools": [NAMED], "tool_choice": choice, "stream": True})
    nameless = event({"tool_calls": [{"index": 0, "id": "c1"}]})
    assert b"c1" in play(parsed, [nameless, call(0, "read", None), arguments(0, "{}"), end("tool_calls")])
    assert b"c1" not in play(parsed, [nameless, call(0, "erase", None)], error=RequestError("No."))


def test_a_top_p_of_zero_is_greedy():
    requests = [
        *in_each_dialect(top_p=0, temperature=0.7),
        completions.parse({"prompt": "a", "top_p": 0}).request,
    ]
    assert [request.options for request in requests] == [{"temperature": 0}] * 4
    assert chat.parse({"messages": HI, "top_p": 0, "n": 2}).request.options == {"top_k": 1}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "title": "Menu", "source": {"type": "text", "data": "Soup 4"}},
        {
            "type": "document",
            "source": {"type": "content", "content": [PRICE | {"text": "Menu"}, PRICE | {"text": "Soup 4"}]},
        },
        {"type": "search_result", "source": "Menu", "content": [PRICE | {"text": "Soup 4"}]},
        {"type": "input_file", "filename": "Menu", "file_data": f"data:text/plain;base64,{SOUP}"},
        {"type": "file", "file": {"filename": "Menu", "file_data": f"data:text/plain;base64,{SOUP}"}},
    ],
)
def test_the_pieces_of_a_document_stand_on_their_own_lines(block):
    turns = [{"role": "user", "content": [PRICE, block, PRICE]}]
    if block["type"] == "input_file":
        request = responses.parse({"input": turns}, []).request
    else:
        request = (
            (chat if block["type"] == "file" else messages)
            .parse({"messages": turns, "max_tokens": 9})
            .request
        )
    assert request.input.messages == [{"role": "user", "content": "Price?\nMenu\nSoup 4\nPrice?"}]


@pytest.mark.parametrize("thinking", ["Hm", [{"type": "text", "text": "H"}, {"type": "text", "text": "m"}]])
def test_a_thinking_part_is_reasoning(thinking):
    reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": thinking}, "Yes."]}
    body = {"messages": [*HI, reply]}
    assert chat.parse(body).request.input.messages[1] == {
        "role": "assistant",
        "content": "Yes.",
        "reasoning": "Hm",
    }
    assert len(body["messages"][1]["content"]) == 2


def test_a_past_refusal_is_the_replys_text():
    reply = {"role": "assistant", "content": None, "refusal": "I will not."}
    assert chat.parse({"messages": [*HI, reply]}).request.input.messages[1]["content"] == "I will not."


@pytest.mark.parametrize("stream", [True, False])
def test_chats_logprobs_have_a_refusal(stream):
    parsed = chat.parse({"messages": HI, "logprobs": True, "stream": stream})
    sent = play(parsed, [*[text("a", logprobs={"content": []})] * 3, end("stop")])
    assert sent.count(b'"content":[],"refusal":null') == (3 if stream else 1)
