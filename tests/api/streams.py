"""Worker streams written by hand, and the official SDKs reading what an encoder makes of them."""

import json

import anthropic
import httpx2
import msgspec
import openai
import pytest

from warmroute.api.dialect import ReplyContext
from warmroute.errors import Fault, RequestError
from warmroute.reply import Chunk, Usage

USAGE = Usage(prompt_tokens=100, completion_tokens=7, cached_tokens=64)
HI = [{"role": "user", "content": "Hi"}]
RESUMED, KEEP_ALIVE = object(), object()


def offering(*names):
    """The `tools` field that lets a reply call these, by dialect."""
    return {
        "chat": {"tools": [{"type": "function", "function": {"name": name}} for name in names]},
        "messages": {"tools": [{"name": name} for name in names]},
        "responses": {"tools": [{"type": "function", "name": name} for name in names]},
    }


def event(delta, finish=None, *, index=0, id="chatcmpl-1", **fields):
    choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish, **fields}
    return {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def role(**fields):
    return event({"role": "assistant", "content": ""}, **fields)


def text(content, finish=None, **fields):
    return event({"content": content}, finish, **fields)


def thought(reasoning):
    return event({"reasoning": reasoning})


def call(position, name, call_id, arguments=None, finish=None):
    function = {"name": name} if arguments is None else {"name": name, "arguments": arguments}
    written = {"index": position, "id": call_id, "type": "function", "function": function}
    return event({"tool_calls": [written]}, finish)


def arguments(position, fragment, finish=None):
    return event({"tool_calls": [{"index": position, "function": {"arguments": fragment}}]}, finish)


def end(reason, **fields):
    return event({}, reason, **fields)


def context(**fields):
    defaults = {
        "request_id": "req_1",
        "model": "m",
        "worker_model": "m",
        "created_s": 1,
        "prompt_tokens": 100,
    }
    return ReplyContext(**defaults | fields)


def feed(encoder, item, first_index=0):
    if item is RESUMED:
        encoder.resumed()
        return b""
    if item is KEEP_ALIVE:
        return encoder.keep_alive()
    payload = item if isinstance(item, bytes) else msgspec.json.encode(item)
    return encoder.feed(payload, msgspec.json.decode(payload, type=Chunk), first_index)


def play(parsed, events, *, usage=USAGE, error=None, **context_fields):
    """All that the client receives."""
    encoder = parsed.encoder(context(**context_fields))
    sent = encoder.start() + b"".join(feed(encoder, item) for item in events)
    return sent + (encoder.fail(error) if error else encoder.finish(usage))


def data_of(stream):
    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def refusal(parse, *body):
    with pytest.raises(RequestError) as caught:
        parse(*body)
    assert caught.value.fault is Fault.INVALID
    return caught.value.message


def _reading(sdk, body, status, headers):
    kind = "application/json" if body.startswith(b"{") else "text/event-stream"
    reply = httpx2.Response(status, headers=headers or {"content-type": kind}, content=body)
    transport = httpx2.MockTransport(lambda request: reply)
    return sdk(
        base_url="http://127.0.0.1",
        api_key="unused",
        max_retries=0,
        http_client=httpx2.Client(transport=transport, trust_env=False),
        _strict_response_validation=True,
    )


def openai_reading(body, status=200, headers=None):
    return _reading(openai.OpenAI, body, status, headers)


def anthropic_reading(body, status=200, headers=None):
    return _reading(anthropic.Anthropic, body, status, headers)
