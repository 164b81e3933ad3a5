"""A worker's reply, in vLLM's streaming format. Only the fields that the router reads are decoded."""

from typing import Any

import msgspec


class FunctionDelta(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCallDelta(msgspec.Struct, gc=False):
    index: int = 0
    id: str | None = None
    function: FunctionDelta | None = None
    extra_content: Any = None  # only from upstreams


class Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the older name of `reasoning`
    tool_calls: list[ToolCallDelta] | None = None
    refusal: str | None = None  # only from upstreams, as is the next
    reasoning_details: list[Any] | None = None


class Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: Delta | None = None  # chat
    text: str | None = None  # completions
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class CompletionDetails(msgspec.Struct, gc=False):
    reasoning_tokens: int | None = None


class WorkerUsage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None
    system_fingerprint: str | None = None  # copied from the event with the usage, the only one that has it

    @property
    def cached_tokens(self) -> int | None:
        details = self.prompt_tokens_details
        return details.cached_tokens if details else None


class Chunk(msgspec.Struct, gc=False):
    """One event of a worker's stream."""

    choices: list[Choice] = []
    usage: WorkerUsage | None = None
    system_fingerprint: str | None = None
    error: Any = None


class Usage(msgspec.Struct, frozen=True):
    """What the client is billed. `prompt_tokens` includes `cached_tokens`."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None = None  # None: the worker does not report it
    reasoning_tokens: int | None = None
    system_fingerprint: str | None = None
