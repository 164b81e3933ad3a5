"""One question in each dialect, and what a client makes of the reply's bytes."""

import json
from dataclasses import dataclass, field

DIALECTS = ("chat", "completions", "messages", "responses")


@dataclass
class Heard:
    text: str = ""
    reasoning: str = ""
    usage: tuple | None = None  # (prompt tokens, completion tokens)
    endings: list = field(default_factory=list)  # "finished" or "error"; a sound reply has exactly one


def question(dialect, text, *, stream, max_tokens=100, **extra):
    """The path and the body."""
    body = {"model": "sim", "stream": stream, **extra}
    if dialect == "responses":
        return "/v1/responses", body | {"input": text, "max_output_tokens": max_tokens, "store": False}
    body["max_tokens"] = max_tokens
    if dialect == "messages":
        return "/v1/messages", body | {"messages": [{"role": "user", "content": text}]}
    if stream:
        body["stream_options"] = {"include_usage": True}
    if dialect == "completions":
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def hear(dialect, body):
    """Reads a stream or a whole reply."""
    heard = Heard()
    lines = (
        [body] if body.startswith(b"{") else [x[6:] for x in body.split(b"\n") if x.startswith(b"data: {")]
    )
    for event in map(json.loads, lines):
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            heard.endings = [*(ending for ending in heard.endings if ending != "error"), "error"]
        else:
            _READERS[dialect](event, heard)
    return heard


def _read_openai(event, heard):
    for choice in event["choices"]:
        part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        heard.text += part.get("content") or ""
        heard.reasoning += part.get("reasoning") or ""
        if choice.get("finish_reason"):
            heard.endings.append("finished")
    if usage := event.get("usage"):
        heard.usage = (usage["prompt_tokens"], usage["completion_tokens"])


def _read_messages(event, heard):
    for part in event.get("content", [event.get("delta", {})]):
        heard.text += part.get("text", "")
        heard.reasoning += part.get("thinking", "")
    if usage := event.get("usage"):
        counts = [count or 0 for name, count in usage.items() if name.endswith("input_tokens")]
        heard.usage = (sum(counts), usage["output_tokens"])
    if event["type"] in ("message", "message_stop"):
        heard.endings.append("finished")


def _read_responses(event, heard):
    kind = event.get("type", "")
    if kind == "response.output_text.delta":
        heard.text += event["delta"]
    elif kind == "response.reasoning_text.delta":
        heard.reasoning += event["delta"]
    elif kind in ("", "response.completed", "response.incomplete"):
        response = event.get("response", event)
        texts = [
            part["text"]
            for item in response["output"]
            if item["type"] == "message"
            for part in item["content"]
        ]
        assert not kind or "".join(texts) == heard.text, "the final response differs from its deltas"
        heard.text = "".join(texts)
        heard.usage = (response["usage"]["input_tokens"], response["usage"]["output_tokens"])
        heard.endings.append("finished")


_READERS = {
    "chat": _read_openai,
    "completions": _read_openai,
    "messages": _read_messages,
    "responses": _read_responses,
}
