"""The request that every dialect is parsed into, and the prompt that it is rendered to."""

from __future__ import annotations

import enum
from array import array
from functools import cached_property
from typing import Any

import msgspec

JsonObject = dict[str, Any]


class Conversation(msgspec.Struct, kw_only=True):
    """All that decides a chat prompt's ids. Messages and tools have OpenAI chat's shape."""

    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    deferred_tools: list[JsonObject] = []  # may be called, but are defined in a message instead of `tools`
    tool_choice: str | JsonObject | None = None
    response_format: JsonObject | None = None
    thinking: bool | None = None  # None leaves it to the model
    reasoning_effort: str | None = None
    documents: list[JsonObject] | None = None
    chat_template: str | None = None
    template_arguments: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    echo: bool = False  # the reply quotes the prompt, which vLLM does only if it renders it
    allowed_tools: list[str] | None = None  # the only tools that may be called; the prompt still lists all
    drops_old_turns: bool = False  # if it is too long, drop the oldest turns instead of refusing it

    def offered_tools(self) -> list[JsonObject]:
        """The functions in `tools`, those that messages declare, and the deferred ones."""
        declared = [tool for message in self.messages for tool in message.get("tools") or ()]
        tools = (*(self.tools or ()), *declared, *self.deferred_tools)
        return [tool for tool in tools if tool.get("function")]


class PlainPrompts(msgspec.Struct, kw_only=True):
    """Prompts that no template touches: text or ids, for completions and embeddings."""

    prompts: list[str | list[int]]
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    default_side: str = "left"  # the side to truncate if none is named: "right" for embeddings, as in vLLM
    has_media: bool = False  # the worker expands some of the ids, so they only name the prefix


class WorkerRoute(enum.StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    EMBEDDINGS = "/v1/embeddings"
    RERANK = "/v1/rerank"
    SCORE = "/v1/score"
    GENERATE = "/inference/v1/generate"
    SKYRL_GENERATE = "/skyrl/v1/generate"  # the same on SkyRL's workers, with expert routes and no usage

    @cached_property
    def passes_ids(self) -> bool:
        """Ids go in and come out, and the client gets the worker's reply unchanged."""
        return self in _PASSING_IDS

    @cached_property
    def scores_pairs(self) -> bool:
        """Only the worker knows how its model joins two texts, so they go to it unrendered, in `options`."""
        return self in (WorkerRoute.RERANK, WorkerRoute.SCORE)

    @cached_property
    def generates(self) -> bool:
        return self in _GENERATING


_PASSING_IDS = frozenset({WorkerRoute.GENERATE, WorkerRoute.SKYRL_GENERATE})
_GENERATING = _PASSING_IDS | {WorkerRoute.CHAT, WorkerRoute.COMPLETIONS}
# The options whose values are token ids, and so fit only one model's vocabulary.
TOKEN_ID_OPTIONS = ("stop_token_ids", "allowed_token_ids", "logit_bias")


class Request(msgspec.Struct, kw_only=True):
    route: WorkerRoute
    model: str | None
    input: Conversation | PlainPrompts
    stream: bool = False
    max_tokens: int | None = None
    choice_count: int = 1
    cache_salt: str | None = None
    priority: int | None = None  # lower goes first, as in vLLM
    unstreamable: bool = False  # vLLM answers it only whole: prompt_logprobs, beam search, embeddings
    options: JsonObject = {}  # sampling and unknown fields, passed on as they are
    repairs: list[str] = []  # each thing that parsing repaired or skipped; see repairs.py
    thinking_budget_tokens: int | None = None  # the most that the model should reason, where that can be set
    has_default_cap: bool = False  # max_tokens is the dialect's, not the client's


class PromptMode(enum.StrEnum):
    IDS = "ids"  # the worker executes exactly our ids
    WORKER = "worker"  # the worker renders; our ids only identify the prefix and are never sent


class Prompt(msgspec.Struct, kw_only=True):
    mode: PromptMode
    ids: array[int]  # type code "I"
    ids_json: bytes  # `ids` as a JSON array; empty in worker mode, or if no worker was expected to need it
    # In a batch of embedding inputs, `ids` has them end to end, and `ids_json` is a list of lists.
    is_batch: bool = False
    unbilled_tokens: int = 0  # tokens at the prompt's end that usage does not count (Kimi-K3)
    worker_fields: JsonObject = {}  # messages, tools and template arguments for the worker's body
    repairs: list[str] = []

    def serialized_ids(self) -> bytes:
        return self.ids_json or msgspec.json.encode(self.ids.tolist())

    def billed_tokens(self, executed_tokens: int | None = None) -> int:
        """The prompt's size in usage and in counting. In worker mode, pass the worker's own count."""
        executed = len(self.ids) if executed_tokens is None else executed_tokens
        return max(executed - self.unbilled_tokens, 0)
