import msgspec
import pytest

from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.reply_reader import as_events
from warmroute.gateway.inference.swallowed import was_swallowed
from warmroute.reply import WorkerUsage
from warmroute.request import Conversation, Request, WorkerRoute


def events(message, finish_reason="stop", continues_text=False):
    reply = {"id": "x", "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}
    return as_events(msgspec.json.encode(reply), continues_text=continues_text)


def call(name, arguments=None):
    return {"tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("stream", "tokens", "options", "expected"),
    [
        (events({}), 1, {}, False),
        (events({}), 2, {}, True),
        (events({}, "length"), 1, {}, False),
        (events({}, "length"), 50, {}, True),
        (events({}), 50, {"include_reasoning": False}, False),
        (events({"reasoning": "Hm"}), 50, {}, False),
        (events(call("read")), 50, {}, False),
        (events(call("Ada")), 50, {}, True),  # what llama3_json streams for {"name": "Ada", "born": 1815}
        (events(call("invented", "{}")), 50, {}, False),
    ],
)
def test_only_tokens_that_nothing_explains_count_as_swallowed(stream, tokens, options, expected):
    request = Request(route=WorkerRoute.CHAT, model=None, input=Conversation(messages=[]), options=options)
    assert was_swallowed(request, stream, WorkerUsage(10, tokens), ["read"]) is expected


def test_what_continues_text_is_text():
    _, (_, said), _ = events({"content": None, "reasoning": " Oslo."}, continues_text=True)
    assert (said.choices[0].delta.content, said.choices[0].delta.reasoning) == (" Oslo.", None)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"choices": [{}]}', b'{"choices": [{"index": 0, "message": 1}]}']
)
def test_a_whole_reply_that_makes_no_sense_is_an_error(body):
    with pytest.raises(WorkerError, match="not a chat completion"):
        as_events(body, continues_text=False)
