"""A session's trace as a trainer reads it. The fields that rLLM's gateway also has are named as there."""

from typing import Literal

from msgspec import Struct, field

from warmroute.request import JsonObject

BreakReason = Literal["no_match", "template", "context", "media", "off"]


class TraceRecord(Struct):
    trace_id: str
    session_id: str
    model: str
    prompt_ids: list[int] = field(name="prompt_token_ids")
    completion_token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    weight_versions: list[JsonObject] | None
    parent_trace_id: str | None
    break_reason: BreakReason | None
