"""`warmroute diff`: where the prompts of two requests first differ, and so where a cache stops helping."""

import os
from collections.abc import Callable
from typing import Any

import click
import msgspec

from warmroute.api.anthropic import messages
from warmroute.api.body import decode_body
from warmroute.api.openai import chat, responses
from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.cli.request_files import read_requests
from warmroute.config import variable_name
from warmroute.errors import RequestError, SetupError
from warmroute.prompt.comparing import shared_length
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.prompt.messages.normalize import normalize
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.request import Conversation, JsonObject, Prompt, PromptMode, Request
from warmroute.settings import RenderSettings

_PARSERS: dict[str, Callable[[JsonObject], Request]] = {
    "chat": lambda body: chat.parse(body).request,
    "messages": messages.parse_count,
    "responses": lambda body: responses.parse(body, []).request,
}
_ANTHROPIC_FIELDS = frozenset({"system", "output_config", "stop_sequences", "context_management"})
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_ANY_MODEL = TemplateTraits(has_developer_role=True, inline_roles=frozenset({"system", "developer"}))
_ALL_MEDIA = frozenset({"image", "video", "audio", "file"})
_CONTEXT_TOKENS = 16
_CONTEXT_CHARS = 40


@click.command("diff", cls=Command, epilog="diff --model Qwen/Qwen3-8B first.json second.json")
@settings_options(RenderSettings)
@click.option("--dialect", type=click.Choice(list(_PARSERS)), help="By default it is told from each body.")
@click.argument("first_file", metavar="A.json")
@click.argument("second_file", metavar="B.json")
def command(first_file: str, second_file: str, dialect: str | None, **flags: Any) -> None:
    """Show where two requests' prefixes part.

    Each file holds a Chat Completions, Messages or Responses request. Without --model, only the requests
    are compared, not their tokens.
    """
    files = (first_file, second_file)
    (a, salt_a), (b, salt_b) = (_read(file, dialect) for file in files)
    lines = []
    if flags["model"] or flags["config"] or os.environ.get(variable_name("model")):
        renderer = load_renderer(load_section(RenderSettings, flags))
        prompts = [_render(renderer, *pair) for pair in zip((a, b), files, strict=True)]
        lines += _compare_prompts(renderer, b, *prompts)
    try:
        lines += _compare_chats(*(normalize(each, _ANY_MODEL, _ALL_MEDIA, strict=False) for each in (a, b)))
    except RequestError as error:
        raise SetupError(error.message) from error
    if salt_a != salt_b:
        lines.append("Their cache_salt differs, so they share no cache at all.")
    click.echo("\n".join(lines))


def _read(file: str, dialect: str | None) -> tuple[Conversation, str | None]:
    raw, *others = read_requests(file)
    if others:
        raise SetupError(f"{file} holds {len(others) + 1} requests, and diff takes one from each file.")
    try:
        body, _ = decode_body(raw)
        if body.get("previous_response_id"):
            raise RequestError("Its history is a stored response, which only the router has.")
        request = _PARSERS[dialect or _dialect_of(body)](body)
    except RequestError as error:
        raise SetupError(f"{file}: {error.message}") from error
    assert isinstance(request.input, Conversation)
    return request.input, request.cache_salt


def _dialect_of(body: JsonObject) -> str:
    if "input" in body:
        return "responses"
    blocks = [
        block for message in _objects(body.get("messages")) for block in _objects(message.get("content"))
    ]
    is_anthropic = (
        not _ANTHROPIC_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return "messages" if is_anthropic else "chat"


def _objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _render(renderer: Renderer, conversation: Conversation, file: str) -> Prompt:
    try:
        return renderer.render(conversation)
    except RequestError as error:
        raise SetupError(f"{file}: {error.message}") from error


def _compare_prompts(renderer: Renderer, second: Conversation, a: Prompt, b: Prompt) -> list[str]:
    shared = shared_length(a.ids, b.ids)
    lines = [f"A has {len(a.ids)} tokens and B has {len(b.ids)}. They share the first {shared}."]
    if PromptMode.WORKER in (a.mode, b.mode):
        lines.append("A worker renders these, so the tokens are those of the router's outline of the prompt.")
    if shared == len(a.ids) == len(b.ids):
        return [*lines, "The prompts are identical."]
    if shared == min(len(a.ids), len(b.ids)):
        longer, shorter = "BA" if shared == len(a.ids) else "AB"
        return [*lines, f"{longer} extends {shorter}, so all of {shorter} can come from the cache."]
    decode = renderer.checkpoint.vocabulary.decode
    index = max(at for at, start in enumerate(renderer.message_starts(second, b, None)) if start <= shared)
    return [
        *lines,
        f"The prompts part at token {shared}, in B's message {index} ({second.messages[index]['role']}):",
        f"  after  {decode(a.ids[max(shared - _CONTEXT_TOKENS, 0) : shared].tolist())!r}",
        f"  A has  {decode(a.ids[shared : shared + _CONTEXT_TOKENS].tolist())!r}",
        f"  B has  {decode(b.ids[shared : shared + _CONTEXT_TOKENS].tolist())!r}",
    ]


def _compare_chats(a: Chat, b: Chat) -> list[str]:
    lines = []
    for name in ("tools", "arguments", "tool_choice", "response_format"):
        lines += _describe_difference(
            "template arguments" if name == "arguments" else name, getattr(a, name), getattr(b, name)
        )
    for index, (left, right) in enumerate(zip(a.messages, b.messages, strict=False)):
        if difference := _describe_difference(f"message {index} ({right['role']})", left, right):
            return lines + difference
    if len(a.messages) == len(b.messages):
        return [*lines, "The requests have the same messages."]
    return [
        *lines,
        f"The requests share their first {min(len(a.messages), len(b.messages))} messages, and one goes on.",
    ]


def _describe_difference(subject: str, a: Any, b: Any) -> list[str]:
    """Compared as JSON text, since the order of keys reaches the prompt."""
    left, right = (msgspec.json.encode(value).decode() for value in (a, b))
    if left == right:
        return []
    at = shared_length(left, right)
    excerpt = slice(max(at - _CONTEXT_CHARS, 0), at + _CONTEXT_CHARS)
    return [
        f"The requests differ in {subject}:",
        f"  A has  {left[excerpt]!r}",
        f"  B has  {right[excerpt]!r}",
    ]
