"""A request's body as vLLM reads it, and vLLM's errors."""

from array import array
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from warmroute.request import JsonObject
from warmroute_workers.vllm.addon import PACKED

TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Prompts = str | list[TokenId | str | list[TokenId]]
_Shape = TypeVar("_Shape")
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}


class VllmError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, in_engine: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.in_engine = in_engine  # found after a stream's headers have gone, so it becomes an event
        kind = _ERROR_TYPES.get(status, "InternalServerError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


def paused_error(*, is_stream: bool) -> VllmError:
    error = VllmError("Generation is paused. Please retry after it resumes.", 503, in_engine=True)
    if not is_stream:
        error.body["error"]["type"] = "ServiceUnavailableError"
    return error


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class KvSource(Struct):
    kv_request_id: str | None = None
    remote_host: str = ""
    remote_port: int = 0


class TransferParams(Struct):
    prompt_token_ids: list[TokenId] | None = None
    remote_kv_source: KvSource | None = None
    do_remote_decode: bool | None = None
    # The rest is a hand-over.
    do_remote_prefill: bool | None = None
    remote_block_ids: list[list[int]] = []
    remote_engine_id: str = ""
    remote_request_id: str = ""
    remote_host: str = ""
    remote_port: int = 0
    remote_blocks_expiry_time: float | None = None  # by the prefiller's clock
    remote_prefill_cached_tokens: int | None = None


class Body(Struct, kw_only=True):
    """The fields of every route together. Unknown ones are ignored."""

    model: str | None = None
    messages: list[JsonObject] | None = None
    prompt: Prompts | None = None
    input: Prompts | None = None
    tokens: list[TokenId] = []
    token_ids: list[TokenId] = []
    sampling_params: JsonObject | None = None
    request_id: str | None = None
    kv_transfer_params: TransferParams | None = None
    cache_salt: str | None = None

    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject | None = None
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None
    documents: Any = None  # a template's, or those to rerank
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    n: Annotated[int, Meta(gt=0, le=16384)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_weight_versions: bool = False
    return_token_strs: bool | None = None
    include_reasoning: bool = True
    encoding_format: str | None = None
    dimensions: Annotated[int, Meta(gt=0, le=16384)] | None = None
    priority: int = 0
    stream_interval: Annotated[int, Meta(ge=1)] | None = None


def decode(raw: bytes, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(raw, type=shape, strict=False)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise VllmError(f"1 validation error: {error}") from None


def with_ids_unpacked(raw: bytes, count: int) -> bytes:
    """The JSON of a body that has `count` ids ahead of it, as the add-on takes them."""
    ids = array("I")
    fields = decode(raw[count * ids.itemsize :], dict[str, msgspec.Raw])
    ids.frombytes(raw[: count * ids.itemsize])
    transfer = decode(bytes(fields.get("kv_transfer_params", b"null")), object)
    if ids and isinstance(transfer, dict) and transfer.get("prompt_token_ids") == PACKED:
        return msgspec.json.encode(
            {**fields, "kv_transfer_params": transfer | {"prompt_token_ids": ids.tolist()}}
        )
    return msgspec.json.encode(fields)


def member(value: Any, *keys: str) -> Any:
    """`value[key][key]...`, or None where the shape is another."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
