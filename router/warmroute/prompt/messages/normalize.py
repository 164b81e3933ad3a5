"""Turns a client's conversation into the chat that a format takes."""

from warmroute.errors import RequestError
from warmroute.prompt.messages.calls import standard_tool
from warmroute.prompt.messages.chat import EFFORTS, Chat, Repairs, TemplateTraits
from warmroute.prompt.messages.history import History
from warmroute.request import Conversation, JsonObject

# The request's own fields decide these; vLLM overrides them too.
_IGNORED_ARGUMENTS = ("add_generation_prompt", "continue_final_message")
# Names that a client may not set as template arguments. They are parameters of transformers'
# `apply_chat_template`, or of Kimi-K3's renderer, and would never reach a template.
REFUSED_ARGUMENTS = frozenset(
    {"chat_template", "messages", "conversation", "tools", "image_prompts"}
    | {"tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length", "return_tensors", "return_dict"}
)


def normalize(
    conversation: Conversation, traits: TemplateTraits, media: frozenset[str], *, strict: bool
) -> Chat:
    repairs = Repairs(strict)
    history = History(traits, media, repairs)
    history.take(conversation.messages, 0, len(conversation.messages))
    history.finish()
    return chat_of(conversation, traits, history, repairs)


def chat_of(conversation: Conversation, traits: TemplateTraits, history: History, repairs: Repairs) -> Chat:
    """Expects a `history` that has taken all of the conversation's messages, and is finished."""
    if not history.messages:
        raise RequestError("messages must hold at least one message.", param="messages")
    last = conversation.messages[-1]
    continues = conversation.continue_final_message or (
        last.get("partial") is True and last["role"] == "assistant"
    )
    tools = conversation.tools or None
    return Chat(
        messages=history.messages,
        tools=tools if tools is None or traits.verbatim else [standard_tool(tool) for tool in tools],
        tool_choice=conversation.tool_choice,
        response_format=conversation.response_format,
        arguments=_template_arguments(conversation, traits),
        add_generation_prompt=conversation.add_generation_prompt and not continues,
        continue_final_message=continues,
        has_media=history.has_media,
        repairs=repairs.kinds,
        call_stubs=history.call_stubs,
    )


def nearest_effort(effort: str, levels: tuple[str, ...]) -> str:
    """The level closest to `effort`. Of two that are equally close, the higher."""
    wanted = EFFORTS.index(effort)
    return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - wanted))


def _template_arguments(conversation: Conversation, traits: TemplateTraits) -> JsonObject:
    """The client's template arguments, plus its thinking and effort under this template's own names."""
    arguments = dict(conversation.template_arguments)
    if arguments:
        if refused := sorted(REFUSED_ARGUMENTS.intersection(arguments)):
            raise RequestError(f"chat_template_kwargs cannot set {refused[0]}.", param="chat_template_kwargs")
        for name in _IGNORED_ARGUMENTS:
            arguments.pop(name, None)
    if conversation.documents is not None:
        arguments["documents"] = conversation.documents
    effort, thinking = conversation.reasoning_effort, conversation.thinking
    if thinking is None and effort is not None:
        thinking = effort != "none"
    if thinking is not None:
        thinking = next(
            (arguments[name] for name in ("enable_thinking", "thinking") if name in arguments), thinking
        )
        arguments = dict.fromkeys(traits.thinking_switches, thinking) | arguments
        arguments = traits.when_thinking.get(bool(thinking), {}) | arguments
        if traits.has_thinking_mode:
            arguments.setdefault("thinking_mode", "enabled" if thinking else "disabled")
    if conversation.thinking is False and (traits.efforts != EFFORTS or traits.off_by_effort):
        effort = "none"  # for models that think unless their effort says otherwise
    if effort := effort or arguments.get("reasoning_effort") or (traits.effort_when_on if thinking else None):
        if effort in EFFORTS:
            effort = traits.effort_words.get(effort) or nearest_effort(effort, traits.efforts)
        arguments["reasoning_effort"] = effort
        arguments.setdefault(traits.effort_variable, effort)
    return arguments
