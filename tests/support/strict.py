"""Checks of whole event streams: each event against the SDK's own types, and their order."""

import json
import re
from collections import defaultdict

from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)
_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)

_MESSAGE_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*"
    r"message_delta message_stop "
)
_ITEM = r"""
    output_item.added,(
        content_part.added,(output_text.delta,)+ output_text.done,content_part.done,
      | content_part.added,(refusal.delta,)+ refusal.done,content_part.done,
      | content_part.added,(reasoning_text.delta,)+ reasoning_text.done,content_part.done,
      | reasoning_summary_part.added,(reasoning_summary_text.delta,)+ reasoning_summary_text.done,
        reasoning_summary_part.done,
      | (function_call_arguments.delta,)* (function_call_arguments.done,)?
      | (custom_tool_call_input.delta,)+ custom_tool_call_input.done,
    ) output_item.done,
"""
_RESPONSE_ORDER = re.compile(rf"created, ({_ITEM})* (completed, | incomplete, | .* failed,)", re.VERBOSE)
_NULLABLE_FIELDS = {
    *("completed_at", "incomplete_details", "previous_response_id", "instructions", "error", "usage"),
    *("max_output_tokens", "max_tool_calls", "metadata", "safety_identifier", "prompt_cache_key"),
}
_TYPED_FIELDS = {
    **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), int | float),
    **dict.fromkeys(("background", "store", "parallel_tool_calls"), bool),
    "top_logprobs": int,
    "service_tier": str,
    "truncation": str,
}


def check_message_events(events):
    """`events` are the decoded data of a Messages stream that ended well."""
    events = [event for event in events if event["type"] != "ping"]
    assert _MESSAGE_ORDER.fullmatch("".join(event["type"] + " " for event in events))
    index = -1
    for event in events:
        _MESSAGE_EVENT.validate_json(json.dumps(event), strict=True)
        index += event["type"] == "content_block_start"
        assert event.get("index", index) == index


def check_response_events(events):
    """`events` are the decoded data of a Responses stream. Returns its final response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    assert names[0] == "created"
    assert _RESPONSE_ORDER.fullmatch("".join(name + "," for name in names if name != "in_progress"))
    added, done, deltas = [], [], defaultdict(str)
    for name, event in zip(names, events, strict=True):
        _RESPONSE_EVENT.validate_json(json.dumps(event), strict=True)
        if "response" in event:
            check_required_fields(event["response"])
        if name == "output_item.added":
            added.append(event["item"]["id"])
        elif name == "output_item.done":
            done.append(event["item"])
            assert (event["item"]["id"], _text_of(event["item"])) == (added[-1], deltas[added[-1]])
        if "output_index" in event:
            assert (event["output_index"], event.get("item_id", added[-1])) == (len(added) - 1, added[-1])
            deltas[added[-1]] += event.get("delta", "")
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    assert events[-1]["response"]["output"] == done
    return events[-1]["response"]


def check_required_fields(response):
    """Open Responses requires what OpenAI's types leave optional."""
    assert response.keys() >= _NULLABLE_FIELDS
    for name, kind in _TYPED_FIELDS.items():
        assert isinstance(response[name], kind), name
    assert (response["completed_at"] is not None) == (response["status"] == "completed")
    assert response["reasoning"].keys() >= {"effort", "summary"}
    assert response["text"]["format"]["type"]
    for tool in response["tools"]:
        assert tool["type"] != "function" or tool.keys() >= {"description", "parameters", "strict"}


def _text_of(item):
    if item["type"] not in ("message", "reasoning", "function_call", "custom_tool_call"):
        return ""  # it has no deltas
    parts = item.get("content") or item.get("summary")
    if parts:
        return parts[0].get("text", parts[0].get("refusal"))
    return item.get("arguments", item.get("input", ""))
