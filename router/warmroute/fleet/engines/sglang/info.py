"""What SGLang says about itself, at /server_info and /metrics."""

import re
from typing import Annotated

import msgspec

from warmroute.fleet.client.address import Address, EventSource, reachable_source, tcp_endpoint
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.info import CacheShape, Count, Parsers, Port, WorkerInfo
from warmroute.fleet.engines.metrics_page import LoadMetrics, read_metrics, read_start_time
from warmroute.fleet.engines.model_list import read_model
from warmroute.settings import RenderSettings

NAME = "SGLang"
REPLY_MARK = "matched_stop"  # a field of each reply's choices
OWNER = "sglang"  # in /v1/models

LOAD_METRICS = LoadMetrics(
    re.compile(rb'\bdp_rank="(\d{1,4})"'),
    {
        "running": b"sglang:num_running_reqs",
        "waiting": b"sglang:num_queue_reqs",
        "kv_usage": b"sglang:token_usage",
        "generated_tokens": b"sglang:realtime_tokens_total",  # it grows with each step, of prefill too
    },
)


class _Publisher(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: Port
    replay_endpoint_port_base: Port | None = None
    topic: str = ""
    block_size: Count | None = None


class _ServerInfo(msgspec.Struct):
    max_total_num_tokens: Count
    page_size: Count | None = None
    version: str | None = None
    dp_size: Annotated[int, msgspec.Meta(gt=0, le=1024)] = 1
    max_running_requests: Count | None = None  # of all ranks together
    disable_radix_cache: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    kv_events: _Publisher | None = None


async def read_info(prober: Prober, settings: RenderSettings, given_events: EventSource | None) -> WorkerInfo:
    page = await read_metrics(prober)
    model = await read_model(prober, settings)
    server = (await prober.ask("/server_info", timeout_s=30.0)).decode(_ServerInfo)
    block_tokens = (server.kv_events and server.kv_events.block_size) or server.page_size or 1
    priority_sign = 1 if server.schedule_low_priority_values_first else -1
    return WorkerInfo(
        model=model,
        add_on=None,
        vllm_version=None,
        started_at_s=read_start_time(page),
        has_metrics=bool(page),
        cache=CacheShape(
            block_tokens=block_tokens,
            capacity_blocks=max(server.max_total_num_tokens // block_tokens, 1),
            is_reported=True,
            prefix_caching=not server.disable_radix_cache,
        ),
        ranks={
            rank: given_events.seen_from(prober.address, rank)
            if given_events
            else _event_source(server.kv_events, rank, prober.address)
            for rank in range(server.dp_size)
        },
        engine=NAME,
        engine_version=server.version,
        parsers=Parsers(server.tool_call_parser, server.reasoning_parser),
        max_sequences=server.max_running_requests and max(server.max_running_requests // server.dp_size, 1),
        priority_sign=priority_sign if server.enable_priority_scheduling else 0,
        capacity_tokens=server.max_total_num_tokens,
        reserved_blocks=0,
    )


def _event_source(publisher: _Publisher | None, rank: int, worker: Address) -> EventSource | None:
    if publisher is None:
        return None
    host, replay_port = publisher.endpoint_host, publisher.replay_endpoint_port_base
    replay = tcp_endpoint(host, replay_port + rank) if replay_port else None
    told = EventSource(tcp_endpoint(host, publisher.endpoint_port_base + rank), replay, publisher.topic)
    return reachable_source(told, worker)
