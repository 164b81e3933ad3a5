"""Each field of the official SDKs' requests is honoured, refused, or named in the reply."""

from typing import get_type_hints

import msgspec
import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from tests.api.streams import HI, refusal
from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, completions, responses
from warmroute.api.unread_fields import HINTS
from warmroute.errors import RequestError
from warmroute.repairs import headers_for, named

DIALECTS = {
    "chat": lambda **fields: chat.parse({"messages": HI, **fields}),
    "completions": lambda **fields: completions.parse({"prompt": "Hi", **fields}),
    "messages": lambda **fields: messages.parse({"messages": HI, "max_tokens": 50, **fields}),
    "responses": lambda **fields: responses.parse({"input": HI, **fields}, []),
}
SDK_TYPES = {
    "chat": chat_params.CompletionCreateParamsBase,
    "completions": completion_params.CompletionCreateParamsBase,
    "messages": message_create_params.MessageCreateParamsBase,
    "responses": response_create_params.ResponseCreateParamsBase,
}
# Labels and cache markers, which ask nothing of a reply, and fields that act only on its way out.
WITHOUT_EFFECT = {
    "chat": {"stream_options"},
    "completions": {"stream_options"},
    "messages": {"metadata", "cache_control"},
    "responses": {
        *("user", "metadata", "safety_identifier", "prompt_cache_key", "stream_options", "max_tool_calls"),
        *("store", "previous_response_id"),
    },
}
ASKING = (2, 0.5, "other", ["a"], ["message.output_text.logprobs"], {"type": "other"})
VALUES = (*ASKING, True, False, "auto", "none", {"effort": "low"}, {"format": {"type": "json_object"}})


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_field_of_any_sdk_vanishes(dialect):
    def outcome(**fields):
        try:
            return msgspec.json.encode(DIALECTS[dialect](**fields).request)
        except RequestError:
            return None

    names = {name for shape in SDK_TYPES.values() for name in get_type_hints(shape)}
    usual = outcome()
    outcomes = {name: {outcome(**{name: value}) for value in VALUES} for name in names}
    asking = {name: {outcome(**{name: value}) for value in ASKING} for name in names}
    vanished = {name for name in names if outcomes[name] <= {usual, None} and usual in asking[name]}
    assert vanished <= WITHOUT_EFFECT[dialect]


@pytest.mark.parametrize(
    ("dialect", "fields", "advice"),
    [
        ("responses", {"system": "Be brief."}, "`instructions`"),
        ("responses", {"messages": HI}, "`input`"),
        ("responses", {"max_tokens": 3}, "`max_output_tokens`"),
        ("responses", {"response_format": {"type": "json_object"}}, "`text`"),
        ("responses", {"reasoning_effort": "low"}, "`reasoning`"),
        ("responses", {"n": 2}, "not supported"),
        ("responses", {"input": [{"type": "mesage", "role": "user", "content": "Hi"}]}, "`message`"),
        ("chat", {"system": "Be brief."}, "`messages`"),
        ("chat", {"max_output_tokens": 3}, "`max_tokens`"),
        ("chat", {"stop_sequences": ["a"]}, "`stop`"),
        ("chat", {"web_search_options": {}}, "runs no tools"),
        ("chat", {"modalities": ["text", "audio"]}, "is text"),
        ("chat", {"guided_regex": "a"}, "`structured_outputs`"),
        ("chat", {"messages": [{"role": "user", "contnet": "Hi"}]}, "`content`"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "txt", "text": "Hi"}]}]}, "`text`"),
        ("chat", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "`tool_calls`"),
        ("messages", {"mcp_servers": [{"name": "files"}]}, "runs no tools"),
        ("messages", {"instructions": "Be brief."}, "`system`"),
        ("messages", {"response_format": {"type": "json_object"}}, "`output_config`"),
        ("messages", {"parallel_tool_calls": False}, "not supported"),
        ("messages", {"thread": {"type": "continue"}}, "whole conversation"),
        ("completions", {"best_of": 2}, "`n`"),
        ("completions", {"messages": HI}, "`prompt`"),
    ],
)
def test_a_field_that_the_reply_would_be_wrong_without_is_refused(dialect, fields, advice):
    assert advice in refusal(lambda: DIALECTS[dialect](**fields))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_value_that_asks_for_nothing_is_neither_refused_nor_named(dialect):
    idle = {"n": 1, "best_of": 1, "modalities": ["text"], "mcp_servers": [], "background": False}
    idle |= {"system": None, "service_tier": "auto", "parallel_tool_calls": True, "store": False}
    assert DIALECTS[dialect](**idle).request.repairs == []


@pytest.mark.parametrize(
    ("dialect", "fields", "name"),
    [
        ("messages", {"context_management": {"edits": [{"type": "clear_thinking"}]}}, "context_management"),
        ("messages", {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ("messages", {"tools": [{"name": "f", "input_examples": [{}]}]}, "tools.input_examples"),
        ("messages", {"tools": [{"name": "f"}, {"name": "g", "allowed_callers": ["code_execution"]}]}, "g"),
        ("responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("responses", {"tools": [{"type": "function", "name": "f"}, {"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [*HI, {"type": "web_search_call"}]}, "web_search_call"),
        ("chat", {"stream": True, "stream_options": {"continuous_usage_stats": True}}, "usage_stats"),
        *(("completions", {hint: "x"}, hint) for hint in sorted(HINTS)),
    ],
)
def test_what_is_left_out_is_named(dialect, fields, name):
    assert headers_for(DIALECTS[dialect](**fields).request.repairs)["x-warmroute-left-out"].endswith(name)


def test_chat_reads_the_reasoning_field_of_other_gateways():
    request = DIALECTS["chat"](reasoning={"effort": "low", "enabled": True, "max_tokens": 9}).request
    assert (request.input.thinking, request.input.reasoning_effort) == (True, "low")
    assert (request.thinking_budget_tokens, request.repairs) == (9, [])


def test_names_stay_text_in_a_header_of_bounded_size():
    repairs = [named("unknown_field", f"{number}\r\nset-cookie: a, " + "é" * 500) for number in range(500)]
    headers = headers_for(repairs)
    assert headers["x-warmroute-repairs"] == "unknown_field"
    names = headers["x-warmroute-left-out"]
    assert names.isascii() and names.isprintable() and len(names) < 1200 and names.count(",") == 16
