"""Kimi-K3's markup. Tags are control ids, and each piece of text between them is encoded alone."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from warmroute.errors import RequestError, SetupError
from warmroute.pacing import pace
from warmroute.prompt.encoding.encoder import Markup, PromptEncoder, Segment
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.incremental.memo import Memo
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.prompt.messages.content import as_parts
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.prompt.renderers.base import EncodeOptions, Format
from warmroute.prompt.renderers.kimi_k3_calls import Label, split_arguments, with_named_results
from warmroute.request import JsonObject

MODEL_TYPES = ("kimi_k3", "kimi_linear")
RENDERER_FILE = "encoding_k3.py"
OPENER_TOKENS = 3  # Moonshot leaves the generation prompt's last tag out of usage
TRAITS = TemplateTraits(
    inline_roles=frozenset({"system"}),
    content="either",
    efforts=("low", "high", "max"),
    thinking_switches=("enable_thinking", "thinking"),
    verbatim=True,
)
# These are not tokens of K3, but its tokenizer class turns the first seven into ids past the vocabulary.
OTHER_CONTROL_STRINGS = frozenset(
    {"<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"}
    | {"<|start_header_id|>", "<|end_header_id|>", "<|kimi_image_placeholder|>"}
)

_MARKERS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
# The revisions of Moonshot's renderer that this file reproduces, by the SHA-256 of their source.
KNOWN_RENDERERS = {
    "b9cb7ae100fed34b9337f80dacee5abbf7e261fe9b74bc0e76366701d46f5333": "launch",
    "49ff03305fdc4be26867972788d36150b67f8a9e852e62bb7959d87482223676": "current",
}
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_NEW_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_CHOICE_WORDING = {"required": "call tools", "none": "NOT call any tools"}
_RAW_JSON = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

_Segments = list[Segment | Markup]

_compact_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode


def renderer_revision(checkpoint: Checkpoint) -> str:
    """The name of the folder's renderer, or the SHA-256 of one that we do not know."""
    source = checkpoint.tokenizer_files.text(RENDERER_FILE)
    if source is None:
        return "current"
    digest = hashlib.sha256(source.encode()).hexdigest()
    return KNOWN_RENDERERS.get(digest, digest)


def thinking_options(defaults: JsonObject, arguments: JsonObject) -> JsonObject:
    """`thinking` and `thinking_effort`, under these names or those that other models use."""
    thinking: Any = True
    effort: Any = "max"
    for given in (defaults, arguments):
        thinking = given.get("thinking", given.get("enable_thinking", thinking))
        effort = given.get("thinking_effort", given.get("reasoning_effort") or effort)
    return {"thinking": bool(thinking), "thinking_effort": effort}


def constraints(chat: Chat) -> JsonObject:
    """`tool_choice` and `response_format`, which Moonshot's renderer also takes as template arguments."""
    is_chosen = chat.tool_choice not in (None, "auto")
    return {
        "tool_choice": chat.tool_choice if is_chosen else chat.arguments.get("tool_choice", chat.tool_choice),
        "response_format": chat.response_format or chat.arguments.get("response_format"),
    }


class KimiK3Format(Format):
    name = "kimi-k3"
    revision = 1
    traits = TRAITS

    def __init__(self, checkpoint: Checkpoint, encoder: PromptEncoder, defaults: JsonObject) -> None:
        self.fingerprint = renderer_revision(checkpoint)
        if self.fingerprint not in KNOWN_RENDERERS.values():
            raise SetupError(
                f"{RENDERER_FILE} is an unknown revision of Kimi-K3's renderer (SHA-256 {self.fingerprint}); "
                "pass --trust-remote-code to run it."
            )
        added = checkpoint.vocabulary.added_tokens
        if missing := [marker for marker in _MARKERS if marker not in added]:
            raise SetupError(f"tokenizer_config.json is not Kimi-K3's: it has no token {missing[0]}.")
        self._open, self._close, self._sep, self._end = (added[marker].id for marker in _MARKERS)
        self._encoder = encoder
        self._defaults = defaults

    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        return self._encoder.encode_segments(
            self._segments(chat, options.memo), options.limit, writes_json=options.writes_json
        )

    def _segments(self, chat: Chat, memo: Memo) -> _Segments:
        thinking, effort = thinking_options(self._defaults, chat.arguments).values()
        segments = [*memo.get("tools", chat.tools, self._declaration)]
        if thinking and effort is not None:
            if effort not in TRAITS.efforts:
                raise RequestError("Kimi-K3's thinking effort is low, high or max.", param="reasoning_effort")
            segments += self._notice("thinking-effort", _EFFORT.format(effort))
        history = chat.messages[:-1] if chat.continue_final_message else chat.messages
        for message, label in with_named_results(history):
            segments += memo.get((label, thinking), message, partial(self._message, label, thinking))
        choice, response_format = constraints(chat).values()
        if isinstance(choice, str) and choice in _CHOICE_WORDING:
            segments += self._notice("tool-choice", _CHOICE.format(choice, _CHOICE_WORDING[choice]))
        if demand := _format_notice(response_format, chat.arguments):
            segments += self._notice("response-format", demand)
        if chat.continue_final_message:
            segments += self._prefill(chat.messages[-1], thinking)
        elif chat.add_generation_prompt:
            segments += (
                self._tag("message", role="assistant"),
                self._tag("think" if thinking else "response"),
            )
        return segments

    def unbilled_tokens(self, chat: Chat) -> int:
        return OPENER_TOKENS if chat.add_generation_prompt else 0

    def reply_segments(self, chat: Chat, reasoning: str, content: str) -> Sequence[Segment] | None:
        thinking = thinking_options(self._defaults, chat.arguments)["thinking"]
        if not chat.add_generation_prompt or bool(reasoning) != thinking:
            return None
        if reasoning and content:
            return [reasoning, self._close, "think", self._sep, self._open, "response", self._sep, content]
        return [reasoning or content]

    def suits_canary(self, chat: Chat) -> bool:
        return True

    def _declaration(self, tools: list[JsonObject] | None) -> _Segments:
        return self._notice("tool-declare", _TOOLS.format(_compact_json(tools))) if tools else []

    def _message(self, label: Label | None, thinking: bool, message: JsonObject) -> _Segments:
        if message.get("tools"):
            return self._notice("tool-declare", _NEW_TOOLS.format(_compact_json(message["tools"])))
        role, body = message["role"], _texts(message)
        if label:
            header = {"tool": label[0], "index": str(label[1])}
        else:
            header = {"name": message["name"]} if message.get("name") else {}
        if role == "assistant":
            thought = self._element("think", [_reasoning(message)]) if thinking else []
            body = thought + self._element("response", body) + self._calls(message.get("tool_calls", ()))
        return self._encoder.grouped([*self._element("message", body, role=role, **header), self._end])

    def _calls(self, calls: Sequence[JsonObject]) -> _Segments:
        body: _Segments = []
        for number, call in enumerate(calls, 1):
            arguments = call["function"]["arguments"]
            members = split_arguments(arguments, keep_source_text=self.fingerprint != "launch")
            children = self._element("json", [arguments], type="object") if members is None else []
            for key, kind, text in members or ():
                children += self._element("argument", [text], key=key, type=kind)
            body += self._element("call", children, tool=call["function"]["name"], index=str(number))
        return self._element("tools", body) if calls else []

    def _prefill(self, message: JsonObject, thinking: bool) -> _Segments:
        if message["role"] != "assistant" or "tool_calls" in message:
            problem = "Kimi-K3 can continue only an assistant message without tool calls."
            raise RequestError(problem, param="continue_final_message")
        name = {"name": message["name"]} if message.get("name") else {}
        segments: _Segments = [self._tag("message", role="assistant", **name)]
        reasoning = _reasoning(message) if thinking else ""
        if thinking and not message["content"]:
            return [*segments, self._tag("think"), reasoning]
        if reasoning:
            segments += self._element("think", [reasoning])
        return [*segments, self._tag("response"), *_texts(message)]

    def _notice(self, kind: str, text: str) -> _Segments:
        return [*self._element("message", [text], role="system", type=kind), self._end]

    def _element(self, tag: str, body: _Segments, **attributes: str) -> _Segments:
        return [self._tag(tag, **attributes), *body, (self._close, tag, self._sep)]

    def _tag(self, tag: str, **attributes: str) -> Markup:
        pace()
        segments: Markup = (self._open, tag)
        for key, value in attributes.items():
            segments += (f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"')
        return (*segments, self._sep)


def _texts(message: JsonObject) -> _Segments:
    return [part["text"] for part in as_parts(message["content"])]


def _reasoning(message: JsonObject) -> str:
    reasoning: str = message.get("reasoning", "")
    return "" if reasoning.isspace() else reasoning


def _format_notice(response_format: Any, arguments: JsonObject) -> str | None:
    fields = response_format if isinstance(response_format, dict) else {"type": response_format}
    kind = fields.get("type")
    if kind != "json_schema":
        return _RAW_JSON.format(kind) if kind == "json_object" else None
    schema: Any = fields.get("json_schema")
    if isinstance(schema, dict):
        schema = schema.get("schema", schema.get("json_schema", schema))
    return _RAW_JSON.format(kind) + _SCHEMA.format(_compact_json(arguments.get("response_schema", schema)))
