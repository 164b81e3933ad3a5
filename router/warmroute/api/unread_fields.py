"""What becomes of a field that a dialect does not read.

If the reply would be wrong without it, the request is refused. Any other field is named in the reply, so that
a client which is newer than the router still works.
"""

from collections.abc import Collection
from typing import Any

from warmroute.api.shapes import invalid
from warmroute.repairs import named
from warmroute.request import JsonObject

_NO_HOSTED_TOOLS = "Not supported: the router runs no tools. Declare a function, and run it in the client."
_UNSUPPORTED = {
    "background": "Background responses are not supported: stream the response.",
    "conversation": "Conversation objects are not supported: use `previous_response_id`.",
    "thread": "Threads are not supported: send the whole conversation.",
    "compaction": "Not supported: ask the model for a summary, or use /v1/responses/compact.",
    "prompt_embeds": "Not supported: the router needs the prompt's tokens.",
    "suffix": "Not supported: write the model's fill-in-the-middle format in `prompt`.",
    "best_of": "Not supported: ask for `n` replies, and choose among them.",
    "moderation": "Not supported: the router moderates nothing.",
    "inference_geo": "Not supported: the router's operator decides where a model runs.",
    **dict.fromkeys(("audio", "modalities"), "Not supported: a reply is text."),
    **dict.fromkeys(("functions", "function_call"), "Not supported: send `tools` and `tool_choice`."),
    **dict.fromkeys(("mcp_servers", "container", "web_search_options"), _NO_HOSTED_TOOLS),
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "vLLM no longer reads this field: send `structured_outputs`.",
    ),
}
# Each row holds the names that the APIs have for one thing, so that an error can give the route's own.
_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens"),
    ("system", "instructions", "messages"),
    ("messages", "input", "prompt"),
    ("response_format", "output_config", "text", "output_format"),
    ("reasoning_effort", "reasoning", "output_config", "thinking"),
    ("stop_sequences", "stop"),
    ("logprobs", "top_logprobs"),
    *((name,) for name in ("tools", "tool_choice", "parallel_tool_calls", "n", "echo", "prompt_logprobs")),
    *((name,) for name in ("previous_response_id", "truncate_prompt_tokens", "documents")),
    *((name,) for name in ("chat_template", "continue_final_message", "use_beam_search")),
)
# The values that ask for nothing, besides null and empty ones.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    "tool_choice": ("none", "auto"),
    "truncation": ("disabled",),
    "thread": ({"type": "create"},),
    "parallel_tool_calls": (True,),
    **dict.fromkeys(("background", "store", "echo", "logprobs", "use_beam_search"), (False,)),
    "continue_final_message": (False,),
    "inference_geo": ("global",),
    "service_tier": ("auto", "default", "standard_only"),
    "speed": ("standard",),
}
# Wishes for how a reply is made, which no worker knows.
HINTS = frozenset(
    {"service_tier", "speed", "verbosity", "prediction", "store", "context_management"}
    | {"prompt_cache_options", "prompt_cache_retention"}
)


def check_unread(body: JsonObject, known: Collection[str], repairs: list[str]) -> None:
    for name, value in body.items():
        if name in known or _is_idle(name, value):
            continue
        if cause := _UNSUPPORTED.get(name) or _misplaced(name, known):
            raise invalid(name, cause)
        repairs.append(named("skipped_field" if name in HINTS else "unknown_field", name))


def name_unread(fields: Any, known: Collection[str], where: str, repairs: list[str]) -> None:
    """Names the fields of an object inside the body, other than the `known`."""
    if isinstance(fields, dict):
        unread = (name for name, value in fields.items() if value and name not in known)
        repairs.extend(named("skipped_field", f"{where}.{name}") for name in unread)


def name_hints(options: JsonObject, repairs: list[str]) -> None:
    """For a request that goes to a worker. Chat keeps its hints until then, as an upstream may take them."""
    hints = (name for name in HINTS.intersection(options) if not _is_idle(name, options[name]))
    repairs.extend(named("skipped_field", name) for name in hints)


def _is_idle(name: str, value: Any) -> bool:
    if name == "web_search_options":  # an empty object turns the search on
        return value is None
    return value in (None, "", [], {}, *_IDLE_VALUES.get(name, ()))


def _misplaced(name: str, known: Collection[str]) -> str | None:
    rows = [row for row in _SYNONYMS if name in row]
    if not rows:
        return None
    own = next((each for row in reversed(rows) for each in row if each in known), None)
    advice = f": use `{own}`" if own else ", and is not supported here"
    return f"This field belongs to another API{advice}."
