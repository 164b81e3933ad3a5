"""The part of a response object that repeats its request, with every field that typed clients require."""

from typing import Any

import msgspec

from warmroute.api.tools import flat_choice
from warmroute.request import Conversation, JsonObject, Request

_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_DEFAULTS: JsonObject = {
    "instructions": None,
    "previous_response_id": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "metadata": {},
    "store": True,
    "truncation": "disabled",
    "safety_identifier": None,
    "prompt_cache_key": None,
}


def echo(body: JsonObject) -> JsonObject:
    """Expects a body that has been validated."""
    reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
    summary = reasoning.get("summary")
    return {
        **{name: default if body.get(name) is None else body[name] for name, default in _DEFAULTS.items()},
        "background": False,
        "service_tier": "default",
        "reasoning": {"effort": None, **reasoning, "summary": None if summary == "none" else summary},
        "text": {**_without_nulls(text), "format": _format(text.get("format"))},
        "tool_choice": _choice(flat_choice(body.get("tool_choice"))),
        # Serialized once, since several events repeat the tools, which are most of their size.
        "tools": msgspec.Raw(msgspec.json.encode(list(map(_tool, body.get("tools") or ())))),
    }


def with_defaults_of(request: Request, model_defaults: dict[str, float], echoed: JsonObject) -> JsonObject:
    """Updates the echo with the model's defaults, and those that its alias added to the request."""
    effort = request.input.reasoning_effort if isinstance(request.input, Conversation) else None
    return {
        **echoed,
        **{name: value for name, value in model_defaults.items() if echoed[name] == _DEFAULTS[name]},
        **{name: request.options[name] for name in _SAMPLING if name in request.options},
        "max_output_tokens": request.max_tokens,
        "reasoning": {**echoed["reasoning"], "effort": effort},
    }


def _tool(given: JsonObject) -> JsonObject:
    if given["type"] == "namespace":
        return {
            **given,
            "description": given.get("description") or "",
            "tools": list(map(_tool, given["tools"])),
        }
    if given["type"] != "function":
        return given
    return {"description": None, "parameters": None, **given, "strict": bool(given.get("strict"))}


def _format(given: JsonObject | None) -> JsonObject:
    if given is None or given["type"] != "json_schema":
        return given or {"type": "text"}
    return {"name": "response", "description": None, **given, "strict": bool(given.get("strict"))}


def _choice(given: Any) -> Any:
    if isinstance(given, dict) and given.get("mode") == "none":  # OpenAI's `allowed_tools` has no such mode
        return "none"
    return given or "auto"


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
