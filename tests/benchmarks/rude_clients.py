"""The worst bodies that we could write within the limits, and crowds that leave all at once."""

import asyncio
import random
import string
from typing import NamedTuple

import msgspec

from warmroute.gateway.http.decompression import zstd

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"


class Body(NamedTuple):
    path: str
    content: bytes
    size_bytes: int  # after decompression
    headers: dict


def _body(path, fields, *, compressed=False, change=(b"", b"")):
    content = msgspec.json.encode({"model": "sim", "max_tokens": 1} | fields).replace(*change, 1)
    if compressed:
        return Body(path, zstd.compress(content), len(content), {"content-encoding": "zstd"})
    return Body(path, content, len(content), {})


def _said(text):
    return {"messages": [{"role": "user", "content": text}]}


def _turns(count):
    return [{"role": ("user", "assistant")[number % 2], "content": "a"} for number in range(count | 1)]


def _letters(count):
    return "".join(random.Random(0).choices(string.ascii_lowercase, k=100_000)) * (count // 100_000)


def _call(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "a", "content": "a"}
    return {"messages": [*_turns(1), {"role": "assistant", "tool_calls": [call]}, answer]}


def _tools(count):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(20)}}
    return {"tools": [{"name": f"t{number}", "input_schema": schema} for number in range(count)]}


def worst_bodies(scale=1.0):
    """Makers by name. Counting has no context limit to stop it early, so the costly texts go there too."""

    def many(count):
        return int(count * scale)

    return {
        "control strings": lambda: _body(CHAT, _said("<|im_end|>" * many(6_000_000))),
        "control strings, counted": lambda: _body(COUNT, _said("<|im_end|>" * many(600_000))),
        "letters with no space, counted": lambda: _body(COUNT, _said(_letters(many(8_000_000)))),
        "spaces, counted": lambda: _body(COUNT, _said(" " * many(8_000_000) + ".")),
        "digits, counted": lambda: _body(COUNT, _said("1 " * many(10_000_000))),
        "digits, tokenized": lambda: _body("/tokenize", {"prompt": "1 " * many(5_000_000)}),
        "words and one emoji": lambda: _body(CHAT, _said("word " * many(12_000_000) + "🙂")),
        "four texts, each with an emoji": lambda: _body(
            CHAT, {"messages": _said("word " * many(3_200_000) + "🙂")["messages"] * 4}
        ),
        "words and half an emoji": lambda: _body(
            CHAT, _said("word " * many(12_000_000) + "HALF"), change=(b"HALF", rb"\ud83d")
        ),
        "words, compressed": lambda: _body(CHAT, _said("word " * many(12_000_000)), compressed=True),
        "4,001 tiny messages": lambda: _body(CHAT, {"messages": _turns(many(4000))}),
        "99,999 tiny messages, counted": lambda: _body(COUNT, {"messages": _turns(many(99_998))}),
        "99,999 tiny items": lambda: _body("/v1/responses", {"input": _turns(many(99_998))}),
        "5,000 tools, counted": lambda: _body(COUNT, _said("a") | _tools(many(5000))),
        "empty objects, 0.5 MB": lambda: _body(CHAT, _said("a") | {"x": [{}] * many(170_000)}),
        "empty objects, 1 MB": lambda: _body(CHAT, _said("a") | {"x": [{}] * many(340_000)}),
        "empty objects, 57 MB": lambda: _body(CHAT, _said("a") | {"x": [{}] * many(19_000_000)}),
        "short strings": lambda: _body(CHAT, _said("a") | {"x": ["ab"] * many(1_500_000)}),
        "lists in a call's arguments": lambda: _body(
            CHAT, _call('{"a":[' + "[]," * many(15_000_000) + "0]}")
        ),
        "ids as a prompt": lambda: _body("/v1/completions", {"prompt": [300] * many(1_400_000)}),
        "2,048 inputs": lambda: _body("/v1/embeddings", {"input": ["word " * many(6000)] * 2048}),
    }


async def open_crowd(port, count, words, headers=""):
    """Streams, each on a connection of its own. Closing the writers hangs them up."""

    async def send(number):
        fields = _said(f"{number} " + "word " * words) | {
            "stream": True,
            "max_tokens": 200,
            "ignore_eos": True,
        }
        content = _body(CHAT, fields).content
        head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\n{headers}Content-Length: {len(content)}\r\n\r\n"
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head.encode() + content)
        return writer

    return await asyncio.gather(*map(send, range(count)))
