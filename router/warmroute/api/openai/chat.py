"""POST /v1/chat/completions. Messages and tools are checked, and as a rule kept exactly as sent."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from warmroute.api.dialect import ParsedRequest
from warmroute.api.json_size import check_call_arguments
from warmroute.api.openai.chat_messages import THOUGHT_TYPES, plain_message
from warmroute.api.openai.common import Generation, ResponseFormat, generation_call, is_unstreamable
from warmroute.api.options import Envelope, Truncation, forward_all
from warmroute.api.shapes import (
    FEW_PARTS,
    FEW_TOOLS,
    Name,
    Natural,
    Positive,
    check_message_count,
    field_names,
    invalid,
    missing,
    read,
    read_each,
)
from warmroute.api.tools import (
    ToolChoice,
    flat_choice,
    named_choice,
    only_allowed,
    resolve_allowed,
    resolve_choice,
    skip_hosted,
)
from warmroute.api.unread_fields import HINTS, name_unread
from warmroute.request import Conversation, JsonObject, WorkerRoute

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PAYLOAD_FIELD = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **{kind: kind for kind in ("refusal", "image_url", "audio_url", "video_url")},
}
_REWRITTEN_TYPES = (*THOUGHT_TYPES, "file")


class _Url(Struct):
    url: str | None = None


class _Part(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: str | _Url | None = None
    audio_url: str | _Url | None = None
    video_url: str | _Url | None = None


class _PastFunction(Struct, gc=False):
    name: str
    arguments: Any = None  # the renderer repairs broken arguments


class _PastCall(Struct, gc=False):
    function: _PastFunction
    id: str | None = None


class _Function(Struct):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None


class _Message(Struct, gc=False):
    role: str
    content: str | Annotated[list[str | _Part], FEW_PARTS] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_PastCall], FEW_PARTS] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None
    # Kimi and DeepSeek declare tools in mid-conversation.
    tools: Annotated[list[_Tool], FEW_TOOLS] | None = None


class _Reference(Struct):
    type: str
    name: Name | None = None


class _Choice(_Reference):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[_Reference] = []


class _Chosen(Struct):
    tool_choice: Literal["auto", "none", "required"] | _Choice | None


class _Thinking(Struct):
    type: str = "enabled"
    effort: str | None = None
    budget_tokens: Natural | None = None


class _Reasoning(Struct):
    """OpenRouter's field, which many chat clients send to every server. An upstream gets it as it is."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Natural | None = None


class _Thought(Struct, kw_only=True):
    thinking: bool | _Thinking | None = None
    reasoning: _Reasoning | None = None
    reasoning_effort: str | None = None

    def merged(self) -> _Reasoning:
        thinking, reasoning = self.thinking, self.reasoning or _Reasoning()
        if isinstance(thinking, _Thinking):
            reasoning = _Reasoning(thinking.type != "disabled", thinking.effort, thinking.budget_tokens)
        elif thinking is not None:
            reasoning.enabled = thinking
        reasoning.effort = self.reasoning_effort or reasoning.effort
        return reasoning


class _Prompt(Truncation, kw_only=True):
    messages: list[Any]
    tools: Annotated[list[_Tool], FEW_TOOLS] | None = None
    response_format: ResponseFormat | None = None
    documents: list[JsonObject] | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _Cap(Struct):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None


class _Options(Struct):
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None
    mm_processor_kwargs: JsonObject | None = None
    media_io_kwargs: JsonObject | None = None


_MESSAGE_FIELDS = field_names(_Message) | {"cache_control"}
_CONSUMED = field_names(Envelope, _Prompt, _Chosen, _Cap) | {
    "thinking",
    "reasoning_effort",
    "n",
    "stream_options",
}
_KNOWN = (
    field_names(Generation, _Options, _Thought)
    | HINTS
    | {"metadata", "prompt_cache_key", "safety_identifier"}
)


def parse(body: JsonObject) -> ParsedRequest:
    envelope, generation = read(body, Envelope), read(body, Generation)
    cap, options = read(body, _Cap), read(body, _Options)
    if options.top_logprobs and not options.logprobs:
        raise invalid("top_logprobs", "`logprobs` must be true as well.")
    repairs: list[str] = []
    conversation = read_conversation(body, repairs)
    # With either option, vLLM silently ignores our ids. So the worker has to render the prompt.
    conversation.echo = bool(generation.echo or options.return_prompt_text)
    unstreamable = is_unstreamable(generation, bool(envelope.stream))
    if unstreamable and conversation.allowed_tools:
        conversation.tools = only_allowed(conversation.tools or [], conversation.allowed_tools) or None
    request = envelope.request(
        WorkerRoute.CHAT, conversation, forward_all(body, _CONSUMED, _KNOWN, repairs), repairs
    )
    request.max_tokens = cap.max_completion_tokens or cap.max_tokens
    request.thinking_budget_tokens = read(body, _Thought).merged().max_tokens
    request.choice_count = generation.n or 1
    request.unstreamable = unstreamable
    return generation_call(request, generation)


def read_conversation(body: JsonObject, repairs: list[str]) -> Conversation:
    """Reads the fields of a chat body that decide its prompt."""
    prompt = read(body, _Prompt)
    check_message_count(len(prompt.messages), "messages")
    to_rewrite, declared = _check_messages(prompt.messages)
    check_call_arguments(prompt.messages)
    for index in to_rewrite:  # this list is a copy, so the body is not changed
        prompt.messages[index] = plain_message(prompt.messages[index])
    if prompt.continue_final_message and prompt.add_generation_prompt:
        raise invalid("continue_final_message", "It cannot be true together with `add_generation_prompt`.")
    if prompt.response_format:
        prompt.response_format.check()
    tools, tool_choice, allowed_tools = _read_tools(body, prompt, declared, repairs)
    reasoning = read(body, _Thought).merged()
    for name, shape in (("thinking", _Thinking), ("reasoning", _Reasoning)):
        name_unread(body.get(name), shape.__struct_fields__, name, repairs)
    return Conversation(
        messages=prompt.messages,
        tools=tools or None,
        tool_choice=tool_choice,
        response_format=body.get("response_format"),
        thinking=reasoning.enabled,
        reasoning_effort=reasoning.effort,
        documents=prompt.documents,
        chat_template=prompt.chat_template,
        template_arguments=prompt.chat_template_kwargs or {},
        add_generation_prompt=prompt.add_generation_prompt is not False and not prompt.continue_final_message,
        continue_final_message=bool(prompt.continue_final_message),
        add_special_tokens=bool(prompt.add_special_tokens),
        truncate_prompt_tokens=prompt.truncate_prompt_tokens,
        truncation_side=prompt.truncation_side,
        allowed_tools=allowed_tools,
    )


def _check_messages(messages: list[Any]) -> tuple[set[int], set[str]]:
    """Returns the indexes of messages that need `plain_message`, and the tool names that messages declare."""
    to_rewrite, declared = set[int](), set[str]()
    for index, message in enumerate(read_each(messages, _Message, "messages")):
        if message.role not in _ROLES:
            cause = f"Unknown role {message.role[:80]!r:.80}; the roles are {', '.join(_ROLES)}."
            raise invalid(f"messages[{index}].role", cause)
        if message.function_call or message.audio:
            field = "audio" if message.audio else "function_call"
            raise invalid(f"messages[{index}].{field}", "Not supported: send `content` or `tool_calls`.")
        if message.content is None:
            if message.role != "assistant" and messages[index].keys() - _MESSAGE_FIELDS:  # it is misspelt
                raise missing("content", where=f"messages[{index}]")
        elif type(message.content) is list:
            for position, part in enumerate(message.content):
                if isinstance(part, str):
                    continue
                if absent := _missing_field(part):
                    raise missing(absent, where=f"messages[{index}].content[{position}]")
                if part.type in _REWRITTEN_TYPES:
                    to_rewrite.add(index)
                elif part.text and part.type not in _PAYLOAD_FIELD:
                    raise invalid(f"messages[{index}].content[{position}].type", "Expected `text`.")
        if message.refusal:
            to_rewrite.add(index)
        if message.tools:
            declared.update(tool.function.name for tool in message.tools if tool.function)
    return to_rewrite, declared


def _missing_field(part: _Part) -> str | None:
    if part.type is None:
        media = part.image_url or part.audio_url or part.video_url  # vLLM lets media go without a type
        return None if media else "type"
    field = _PAYLOAD_FIELD.get(part.type)
    return field if field and getattr(part, field) is None else None


def _read_tools(
    body: JsonObject, prompt: _Prompt, declared: set[str], repairs: list[str]
) -> tuple[list[JsonObject], ToolChoice, list[str] | None]:
    tools, hosted = [], []
    for index, tool in enumerate(prompt.tools or ()):
        if tool.type == "custom":
            raise invalid(f"tools[{index}]", "Custom tools are supported on /v1/responses only.")
        if tool.type != "function":
            hosted.append(tool.function.name if tool.function else tool.type)
        elif tool.function is None:
            raise missing("function", where=f"tools[{index}]")
        else:
            tools.append(body["tools"][index])
    skip_hosted(hosted, len(tools), repairs)

    usable = {tool["function"]["name"] for tool in tools} | declared
    given = read({"tool_choice": flat_choice(body.get("tool_choice"))}, _Chosen).tool_choice
    if not isinstance(given, _Choice):
        return tools, resolve_choice(given, usable, hosted), None
    if given.type == "allowed_tools":
        return tools, *resolve_allowed(given.mode, [tool.name or tool.type for tool in given.tools], usable)
    if given.name is None and given.type == "function":
        raise missing("function", where="tool_choice")
    return tools, resolve_choice(named_choice(given.name or given.type), usable, hosted), None
