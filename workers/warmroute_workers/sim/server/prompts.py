"""A body's prompts as ids, checked as vLLM checks them."""

from array import array

import msgspec

from warmroute.errors import RequestError
from warmroute.prompt.renderer import Renderer
from warmroute.request import Conversation, PlainPrompts
from warmroute_workers.sim.server.body import Body, Prompts, VllmError, member

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


def chat_ids(renderer: Renderer, body: Body, *, ignore_ids: bool = False) -> "array[int]":
    if not body.messages:
        raise VllmError("`messages` must hold at least one message.", param="messages")
    given = body.kv_transfer_params.prompt_token_ids if body.kv_transfer_params else None
    if given and not (ignore_ids or body.echo or _has_media(body)):
        return _checked(renderer, given, in_engine=False)
    try:
        return renderer.render(_conversation(body)).ids
    except RequestError as error:
        raise VllmError(error.message, param=error.param) from None
    except (KeyError, TypeError, AttributeError) as error:  # the renderer counts on checked shapes
        raise VllmError(f"1 validation error: malformed messages or tools ({error!r})") from None


def plain_ids(renderer: Renderer, body: Body, prompts: Prompts | None) -> "list[array[int]]":
    if not prompts:
        raise VllmError("You must pass at least one prompt")
    single = isinstance(prompts, str) or isinstance(prompts[0], int)
    try:
        listed = msgspec.convert([prompts] if single else prompts, list[str | list[int]])
    except msgspec.ValidationError as error:
        raise VllmError(f"1 validation error: {error}") from None
    return [_plain(renderer, body, prompt) for prompt in listed]


def _plain(renderer: Renderer, body: Body, prompt: str | list[int]) -> "array[int]":
    if not prompt:
        raise VllmError("The decoder prompt cannot be empty")
    if isinstance(prompt, list):
        return _checked(renderer, prompt, in_engine=True)
    plain = PlainPrompts(
        prompts=[prompt],
        add_special_tokens=body.add_special_tokens is not False,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    try:
        return renderer.render_plain(plain)[0].ids
    except RequestError as error:
        raise VllmError(error.message, param=error.param) from None


def _checked(renderer: Renderer, ids: list[int], *, in_engine: bool) -> "array[int]":
    if (largest := max(ids)) >= vocabulary_size(renderer):
        raise VllmError(f"Token id {largest} is out of vocabulary", in_engine=in_engine)
    return array("I", ids)


def vocabulary_size(renderer: Renderer) -> int:
    """The model's embedding table may be longer than its tokenizer."""
    checkpoint = renderer.checkpoint
    return max(checkpoint.vocabulary.size, checkpoint.config.get("vocab_size") or 0)


def _has_media(body: Body) -> bool:
    contents = [message.get("content") for message in body.messages or []]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return any((member(part, "type") or "text") not in _TEXT_PARTS for part in parts)


def _conversation(body: Body) -> Conversation:
    return Conversation(
        messages=body.messages or [],
        tools=body.tools,
        tool_choice=body.tool_choice,
        response_format=body.response_format,
        reasoning_effort=body.reasoning_effort,
        documents=body.documents,
        template_arguments=body.chat_template_kwargs or {},
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=bool(body.add_special_tokens),
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
