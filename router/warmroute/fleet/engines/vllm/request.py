"""A request in vLLM's fields."""

import secrets
import time

import msgspec

from warmroute.fleet.engines.info import Parsers
from warmroute.fleet.engines.worker_request import (
    Body,
    HandOver,
    PrefillLeg,
    Pull,
    WorkerCall,
    WorkerRequest,
)
from warmroute.request import JsonObject, PromptMode, WorkerRoute
from warmroute.routing.job import NORMAL_PRIORITY

VERSION_HEADER = "x-warmroute-render-version"

_ID_FIELDS = {WorkerRoute.COMPLETIONS: b',"prompt":', WorkerRoute.EMBEDDINGS: b',"input":'}
# Some of vLLM's tool parsers cut a call's arguments when an event holds several tokens. These do not.
INTERVAL_SAFE_TOOL_PARSERS = frozenset(
    {
        *("sim", "hermes", "qwen3_coder", "glm47", "kimi_k2", "gemma4", "mistral", "minimax_m2"),
        *("deepseek_v4", "deepseek_v41", "muse_glimmer", "granite", "granite4", "ling3", "poolside_v1"),
        *("hy_v3", "lfm2", "minimax_m3", "minicpm5", "openai"),
    }
)
# Likewise, olmo3's reasoning parser drops the answer that shares an event with the end of the thought.
INTERVAL_SAFE_REASONING_PARSERS = frozenset(
    {
        *(None, "sim", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "gemma4", "glm45"),
        *("hy_v3", "kimi_k2", "ling3", "minimax_m2", "minimax_m3", "mistral", "muse_glimmer", "nemotron_v3"),
        *("openai_gptoss", "poolside_v1", "qwen3"),
    }
)
_PACKED_IDS_HEADER = "x-warmroute-packed-ids"
_FEWEST_IDS_TO_PACK = 2000  # below this JSON costs the worker no more
# A prefill worker holds KV for a limited time, its lease. We start a hand-over only in the first half,
# which leaves the request time to reach the decode worker. That one renews the lease from then on,
# and discards what it has read too late.
_USABLE_SHARE_OF_LEASE = 0.5


class Abilities(msgspec.Struct, frozen=True, kw_only=True):
    """What this worker's version and set-up let a request contain."""

    takes_priority: bool = False
    takes_interval: bool = False
    takes_packed_ids: bool = False
    parsers: Parsers | None = None  # None if the worker does not tell


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: JsonObject | None = None


def write_request(outgoing: WorkerRequest, abilities: Abilities) -> WorkerCall:
    headers = outgoing.headers()
    headers[VERSION_HEADER] = outgoing.render_version
    route = outgoing.request.route
    fields = _generate_fields(outgoing) if route.passes_ids else _fields(outgoing)
    if abilities.takes_priority and outgoing.priority != NORMAL_PRIORITY:
        fields["priority"] = outgoing.priority - NORMAL_PRIORITY
    if route.passes_ids:
        if "request_id" in fields:  # a trainer aborts by its own id, and the header would replace that
            del headers["x-request-id"]
        opened = msgspec.json.encode(fields)[:-1]
        return WorkerCall(route, headers, [opened, b',"token_ids":', outgoing.prompt.serialized_ids(), b"}"])
    interval = 1
    if abilities.takes_interval and outgoing.is_streamed:
        is_safe = route is not WorkerRoute.CHAT or bears_interval(
            abilities.parsers, bool(fields.get("tools"))
        )
        interval = fields.get("stream_interval") or (outgoing.stream_interval if is_safe else None) or 1
        if interval != 1:
            fields["stream_interval"] = interval
    if outgoing.prompt.mode is PromptMode.WORKER:
        return WorkerCall(route, headers, outgoing.encode_without_ids(fields), tokens_per_event=interval)
    move = _move_fields(outgoing) if outgoing.kv_move is not None and route.generates else None
    # The ids are spliced between pieces of JSON, so that a long prompt is neither encoded nor copied again.
    if route is WorkerRoute.CHAT:
        opening = msgspec.json.encode(move)[:-1] + b"," if move else b"{"
        before, after = b',"kv_transfer_params":%b"prompt_token_ids":' % opening, b"}}"
    else:
        before, after = _ID_FIELDS[route], b"}"
        if move:
            fields["kv_transfer_params"] = move
    opened, ids = msgspec.json.encode(fields)[:-1], outgoing.prompt.ids
    if abilities.takes_packed_ids and route is WorkerRoute.CHAT and len(ids) >= _FEWEST_IDS_TO_PACK:
        headers[_PACKED_IDS_HEADER] = str(len(ids))
        body: Body = [memoryview(ids).cast("B"), opened, before, b'"packed"', after]
    else:
        body = [opened, before, outgoing.prompt.serialized_ids(), after]
    return WorkerCall(route, headers, body, moves_kv=bool(move), tokens_per_event=interval)


def bears_interval(parsers: Parsers | None, has_tools: bool) -> bool:
    """Whether a chat's reply is known to come out the same with several tokens to an event."""
    return (
        parsers is not None
        and parsers.reasoning in INTERVAL_SAFE_REASONING_PARSERS
        and (not has_tools or parsers.tool in INTERVAL_SAFE_TOOL_PARSERS)
    )


def read_hand_over(outgoing: WorkerRequest, body: bytes, lease_s: float) -> HandOver | None:
    try:
        fields = msgspec.json.decode(body, type=_PrefillReply).kv_transfer_params
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    if not fields or not fields.get("do_remote_prefill") or not fields.get("remote_block_ids"):
        return None
    if fields.get("remote_blocks_expiry_time") is None:  # so the decode worker could not tell that it is late
        return None
    fields.pop("prompt_token_ids", None)
    usable_until = time.monotonic() + _USABLE_SHARE_OF_LEASE * lease_s
    return HandOver(
        fields=fields,
        ids=outgoing.prompt.ids,
        salt=outgoing.salt,
        adapter=outgoing.adapter,
        usable_until=usable_until,
    )


def _fields(outgoing: WorkerRequest) -> JsonObject:
    fields = {**outgoing.prompt.worker_fields, "model": outgoing.adapter or outgoing.model_name}
    if not isinstance(outgoing.kv_move, PrefillLeg):
        fields = outgoing.request.options | fields
        outgoing.add_generation_fields(fields)
        return fields
    # A prefill leg's one token is thrown away, so it gets no option that shapes the reply.
    for name in ("tools", "tool_choice", "response_format"):  # each could have a grammar compiled
        fields.pop(name, None)
    return fields | {"max_tokens": 1} | ({"cache_salt": outgoing.salt} if outgoing.salt else {})


def _generate_fields(outgoing: WorkerRequest) -> JsonObject:
    """How to sample and when to stop is the trainer's business, so no stop ids are added."""
    fields = {**outgoing.request.options, "model": outgoing.adapter or outgoing.model_name}
    fields["sampling_params"] = sampling = dict(fields["sampling_params"])
    sampling.pop("max_tokens", None)
    if outgoing.max_tokens is not None:
        sampling["max_tokens"] = outgoing.max_tokens
    if outgoing.is_streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if salt := outgoing.salt:
        fields["cache_salt"] = salt
        if features := fields.get("features"):  # vLLM keeps images under these names, whatever the salt
            hashes = {kind: [salt + each for each in names] for kind, names in features["mm_hashes"].items()}
            fields["features"] = features | {"mm_hashes": hashes}
    return fields


def _move_fields(outgoing: WorkerRequest) -> JsonObject | None:
    """The kv_transfer_params of a pull, a hand-over or a prefill leg."""
    move = outgoing.kv_move
    if isinstance(move, Pull):
        # The source tells pulls apart by kv_request_id. It is random, since a retry repeats the request's id.
        source = {"kv_request_id": secrets.token_hex(16), "remote_host": move.host, "remote_port": move.port}
        return {"remote_kv_source": source}
    if isinstance(move, HandOver):
        return move.fields if move.claim(outgoing) else None
    return {"do_remote_decode": True}
