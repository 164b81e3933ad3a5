"""What vLLM says about itself. Only /v1/models is required; the rest is used where it exists."""

import re

import msgspec

from warmroute.fleet.client.address import EventSource, reachable_source
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.info import (
    ASSUMED_BLOCK_TOKENS,
    ASSUMED_CACHE_TOKENS,
    AddOn,
    CacheShape,
    Parsers,
    WorkerInfo,
)
from warmroute.fleet.engines.metrics_page import LoadMetrics, read_labels, read_metrics, read_start_time
from warmroute.fleet.engines.model_list import read_model
from warmroute.settings import RenderSettings


def _read_tier_blocks(page: bytes) -> int:
    """vLLM tells the CPU tier's size from 0.35 on, but only once its engine has run a step."""
    tier = read_labels(page, b"vllm:kv_offload_config_info")
    return _count(tier, "cpu_num_chunks") * _count(tier, "cpu_blocks_per_chunk")


LOAD_METRICS = LoadMetrics(
    re.compile(rb'\bengine="(\d{1,4})"'),
    {
        "running": b"vllm:num_requests_running",
        "waiting": b"vllm:num_requests_waiting",
        "kv_usage": b"vllm:kv_cache_usage_perc",
        "generated_tokens": b"vllm:generation_tokens_total",
        "cpu_tier_fill": b"vllm:kv_offload_cpu_cache_resident_perc",
    },
    _read_tier_blocks,
)


class _Version(msgspec.Struct):
    version: str


class _Publisher(msgspec.Struct):
    endpoint: str = ""
    replay_endpoint: str | None = None
    topic: str = ""
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"


async def read_info(prober: Prober, settings: RenderSettings, given_events: EventSource | None) -> WorkerInfo:
    # The boot id and start time are read first, so that a restart during the other probes is noticed later.
    add_on = await read_add_on(prober)
    page = await read_metrics(prober)
    model = await read_model(prober, settings)
    told = (await prober.ask("/version")).decode_if_possible(_Version)
    version = told.version if told else None
    listed = await _read_event_sources(prober)
    ranks = sorted({*LOAD_METRICS.read(page), *listed}) or [0]
    if given_events:
        listed = {rank: given_events.seen_from(prober.address, rank - ranks[0]) for rank in ranks}
    config = read_labels(page, b"vllm:cache_config_info")
    # The KV format includes the weights, since vLLM would take KV from a peer that has other ones.
    weights = (add_on and add_on.weights_id) or model.root
    return WorkerInfo(
        model=model,
        add_on=add_on,
        vllm_version=version,
        started_at_s=read_start_time(page),
        has_metrics=bool(page),
        cache=_cache_shape(config, len(ranks), _drops_last_block(page, version)),
        ranks={rank: listed.get(rank) for rank in ranks},
        engine_version=version,
        parsers=Parsers(add_on.tool_parser, add_on.reasoning_parser) if add_on else None,
        max_sequences=add_on.max_sequences if add_on else None,
        priority_sign=1 if add_on and add_on.priority_policy else 0,
        cpu_tier_blocks=_read_tier_blocks(page),
        kv_format=f"{weights} {version} {config.get('cache_dtype')} {config.get('prefix_caching_hash_algo')}",
    )


async def read_add_on(prober: Prober) -> AddOn | None:
    answer = await prober.ask("/warmroute/info")
    return None if answer.is_refusal else answer.decode(AddOn)


async def _read_event_sources(prober: Prober) -> dict[int, EventSource]:
    sources = {}
    publishers = (await prober.ask("/kv_event_sources")).decode_if_possible(dict[int, _Publisher])
    for rank, publisher in (publishers or {}).items():
        told = EventSource(publisher.endpoint, publisher.replay_endpoint, publisher.topic)
        is_on = publisher.enable_kv_cache_events and publisher.publisher != "null"
        if is_on and (source := reachable_source(told, prober.address)):
            sources[rank] = source
    return sources


def _cache_shape(config: dict[str, str], rank_count: int, drops_last_block: bool) -> CacheShape:
    block_tokens = _count(config, "block_size") or ASSUMED_BLOCK_TOKENS
    # vLLM adds up the blocks of all ranks. Its size in tokens is for one rank, but a hybrid model holds that
    # many only in requests of the full context length.
    blocks = _count(config, "num_gpu_blocks") // rank_count
    blocks = blocks or _count(config, "kv_cache_size_tokens") // block_tokens
    return CacheShape(
        block_tokens=block_tokens,
        capacity_blocks=blocks or max(ASSUMED_CACHE_TOKENS // block_tokens, 1),
        is_reported=bool(_count(config, "block_size") and blocks),
        prefix_caching=config.get("enable_prefix_caching") != "False",
        match_unit_tokens=_count(config, "prefix_match_unit"),
        drops_last_block=drops_last_block,
    )


def _drops_last_block(page: bytes, version: str | None) -> bool:
    """Before 0.33, EAGLE and MTP compute a hit's last block again. The index corrects this for n-grams."""
    release = re.match(r"0\.(\d{1,4})\.", version or "")
    return bool(release and int(release[1]) < 33 and b"\nvllm:spec_decode_num_drafts" in page)


def _count(config: dict[str, str], label: str) -> int:
    text = config.get(label, "")
    return int(text) if text.isdecimal() and len(text) < 16 else 0
