"""A request as an endpoint gets it.

Only listed fields pass. Others could store the prompt, choose a dearer model or tier, or name a host, all
under the operator's key.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.engines.openai import history
from warmroute.prompt.messages.normalize import REFUSED_ARGUMENTS
from warmroute.repairs import named
from warmroute.request import Conversation, JsonObject, PlainPrompts, Request, WorkerRoute

BYTES_PER_TOKEN = 4
CAP_FIELDS = ("max_tokens", "max_completion_tokens")
# The fields by which endpoints keep their users' caches apart: OpenAI's, vLLM's and DeepSeek's.
CACHE_FIELDS = ("prompt_cache_key", "cache_salt", "user_id")

# A reply is still useful without these fields, so any that the endpoint refuses is dropped.
OPTIONAL_FIELDS = frozenset(
    {
        *("temperature", "top_p", "top_k", "top_a", "min_p", "seed", "random_seed", "logit_bias", "stop"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "ignore_eos"),
        *("stop_token_ids", "bad_words", "include_stop_str_in_output", "skip_special_tokens"),
        *("spaces_between_special_tokens", "thinking_token_budget", "parallel_tool_calls", "verbosity"),
        *("reasoning", "include_reasoning", "prediction", "cache_control", "user", "safety_identifier"),
        *("reasoning_effort", "chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
        *("stream_options", *CACHE_FIELDS),
    }
)
_SAFE_OPTIONS = OPTIONAL_FIELDS.difference(CACHE_FIELDS) | {
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "echo", "response_format"),
    *("structured_outputs", "allowed_token_ids", "use_beam_search", "length_penalty", "return_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "json_schema"),
    *("return_tokens_as_token_ids", "encoding_format", "dimensions", "input_type", "task", "use_activation"),
    *("query", "documents", "text_1", "text_2", "top_n", "return_documents", "instruction"),
    *("max_tokens_per_query", "max_tokens_per_doc", "truncate_prompt_tokens", "truncation_side"),
}
_PROMPT_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")
# Providers count a few hundred to a few thousand tokens for an image or a clip, whatever its size in bytes.
_TOKENS_PER_MEDIUM = 1000
# A longer reply could outlast our wait for its first byte, so it is streamed.
_MAX_WHOLE_TOKENS = 16_384

# The endpoint's tokenizer is not known, so we look for the strings with which open models end a turn or a
# tool result. The patterns run on JSON text. Each starts with one fixed byte, which makes the search many
# times faster.
_CONTROL_STRINGS = {
    b"<": re.compile(
        r'<(?=(?:\||｜)[^<>\s"]{1,64}>|[^<>\s"]{1,64}(?:\||｜)>|(?:start|end)_of_turn>|/tool_response>)'.encode()
    ),
    b"[": re.compile(rb"\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\])"),
}
_ZERO_WIDTH_SPACE = "\u200b".encode()


class Draft(msgspec.Struct):
    """A request's fields, before the remedies for what this endpoint refuses."""

    fields: JsonObject
    repairs: list[str]
    must_be_whole: bool
    tool_names: dict[str, str] = {}  # the client's name for each tool that is sent under another


class Style(msgspec.Struct, frozen=True):
    """How one tenant's requests are written for one model."""

    model_name: str
    cache_key: str | None
    cache_field: str | None  # a further field for the key
    prefers_whole: bool  # whether a client that does not stream may get its reply from one body


def draft(request: Request, style: Style, *, strict_order: bool, short_ids: bool) -> Draft:
    fields = {name: value for name, value in request.options.items() if name in _SAFE_OPTIONS}
    unsafe = request.options.keys() - fields.keys() - {"prompt_cache_key"}
    repairs = [named("skipped_field", name) for name in unsafe if request.options[name]]
    written = Draft(fields, repairs, request.unstreamable)
    fields["model"] = style.model_name
    asked = request.input
    if isinstance(asked, Conversation):
        fields["messages"] = history.write_messages(
            asked, written.repairs, strict_order=strict_order, short_ids=short_ids
        )
        _add_chat_fields(written, asked)
    elif not request.route.scores_pairs:
        name = "prompt" if request.route.generates else "input"
        fields[name] = asked.prompts[0] if len(asked.prompts) == 1 else asked.prompts
    arguments = fields.get("chat_template_kwargs")
    if isinstance(arguments, dict) and (refused := sorted(REFUSED_ARGUMENTS.intersection(arguments))):
        raise RequestError(f"chat_template_kwargs cannot set {refused[0]}.", param="chat_template_kwargs")
    further = {
        "truncate_prompt_tokens": asked.truncate_prompt_tokens,
        "truncation_side": asked.truncation_side,
        "max_tokens": request.max_tokens,
        "n": request.choice_count if request.choice_count > 1 else None,
        "prompt_cache_key": style.cache_key if request.route is WorkerRoute.CHAT else None,
    }
    if style.cache_field:
        further[style.cache_field] = style.cache_key
    fields |= {name: value for name, value in further.items() if value is not None}
    # Reading an event for each token costs many times the CPU of one body.
    is_whole = style.prefers_whole and not request.stream and (request.max_tokens or 0) <= _MAX_WHOLE_TOKENS
    set_streaming(fields, not (is_whole or request.unstreamable))
    return written


def set_streaming(fields: JsonObject, streams: bool) -> None:
    if streams:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    else:
        fields.pop("stream", None)
        fields.pop("stream_options", None)


def cache_key(request: Request) -> str | None:
    """A key for the tenant's own cache, which tells nothing of the tenant. A client's key only divides it."""
    salt, given = request.cache_salt, request.options.get("prompt_cache_key")
    if salt is None:
        return given if isinstance(given, str) else None
    return hashlib.sha256(msgspec.json.encode([salt, given])).hexdigest()[:32]


def encode(written: Draft) -> bytes:
    """The body. A zero-width space keeps each control string in its prompt from becoming a control token."""
    fields = dict(written.fields)
    for name in _PROMPT_FIELDS if "messages" in fields else ():
        if name in fields:
            text = plain = msgspec.json.encode(fields[name])
            for first, pattern in _CONTROL_STRINGS.items():
                text = pattern.sub(first + _ZERO_WIDTH_SPACE, text)
            if len(text) > len(plain):
                written.repairs.append("escaped_control_string")
            fields[name] = msgspec.Raw(text)
    return msgspec.json.encode(fields)


def estimated_tokens(fields: Mapping[str, Any], body: bytes) -> int:
    """The prompt's size until the endpoint has counted it."""
    media = [part for part in parts_of(fields.get("messages", ())) if part["type"] != "text"]
    text_bytes = len(body) - sum(len(msgspec.json.encode(medium)) for medium in media)
    return text_bytes // BYTES_PER_TOKEN + len(media) * _TOKENS_PER_MEDIUM


def parts_of(messages: Iterable[JsonObject]) -> list[JsonObject]:
    return [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]


def single_prompts(request: Request) -> list[Request]:
    """Not every endpoint streams a list of prompts, so each is asked for on its own."""
    asked = request.input
    if request.unstreamable or not isinstance(asked, PlainPrompts):
        return [request]
    inputs = [msgspec.structs.replace(asked, prompts=[prompt]) for prompt in asked.prompts]
    return [msgspec.structs.replace(request, input=each) for each in inputs]


def _add_chat_fields(written: Draft, asked: Conversation) -> None:
    if asked.chat_template is not None:
        raise RequestError("An upstream model takes no `chat_template`.", param="chat_template")
    tools, choice = history.callable_tools(asked), asked.tool_choice
    if not tools:  # OpenAI refuses these without tools
        choice = None
        written.fields.pop("parallel_tool_calls", None)
    names = (tool["function"]["name"] for tool in tools)
    written.tool_names = {sent: name for name in names if (sent := history.sent_name(name)) != name}
    effort = asked.reasoning_effort or ("medium" if asked.thinking else None)
    fields = {
        "tools": list(map(history.with_sent_name, tools)) or None,
        "tool_choice": history.with_sent_name(choice) if isinstance(choice, dict) else choice,
        "response_format": asked.response_format,
        "reasoning_effort": "none" if asked.thinking is False else effort,
        # The rest is no part of OpenAI's API, and is sent only where the client asked for it.
        "documents": asked.documents,
        "chat_template_kwargs": asked.template_arguments or None,
        "continue_final_message": asked.continue_final_message or None,
        "add_generation_prompt": None if asked.add_generation_prompt else False,
    }
    # The client has set the effort in its own way, in `reasoning`.
    if "reasoning" in written.fields:
        del fields["reasoning_effort"]
    written.fields |= {name: value for name, value in fields.items() if value is not None}
