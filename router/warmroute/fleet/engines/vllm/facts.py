"""What a worker says about itself. Only /v1/models is required; the rest is used where it exists."""

from pathlib import PurePosixPath
from typing import Annotated, TypeVar

import msgspec

from warmroute.fleet.client.address import EventSource, is_endpoint, is_foreign_loopback
from warmroute.fleet.client.probe import ProbeError, Prober
from warmroute.fleet.engines.vllm.metrics import read_cache_config, read_loads, read_start_time
from warmroute.settings import RenderSettings

_T = TypeVar("_T")

_ASSUMED_BLOCK_TOKENS = 16
_ASSUMED_CACHE_TOKENS = 1 << 20  # generous: too small a guess would hold requests back for no reason


class AddOn(msgspec.Struct, frozen=True):
    render_version: Annotated[str, msgspec.Meta(pattern=r"^[ -~]{1,200}\Z")]  # it goes into a header
    boot_id: str | None = None
    simulated: bool = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    priority_policy: bool | None = None
    hand_over_lease_s: float | None = None


class ServedModel(msgspec.Struct, frozen=True):
    name: str
    root: str  # the checkpoint that it was loaded from
    is_named: bool  # False if nothing but the probes says that this is our model
    context_tokens: int | None
    adapters: frozenset[str]


class CacheShape(msgspec.Struct, frozen=True):
    block_tokens: int
    capacity_blocks: int  # of each rank
    is_reported: bool
    prefix_caching: bool


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    model: ServedModel
    add_on: AddOn | None
    vllm_version: str | None
    started_at_s: float | None
    has_metrics: bool
    cache: CacheShape
    ranks: dict[int, EventSource | None]

    @property
    def boot(self) -> str | float | None:
        """Differs after each restart. None if the worker offers no such thing."""
        return (self.add_on and self.add_on.boot_id) or self.started_at_s


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class _Version(msgspec.Struct):
    version: str


class _Publisher(msgspec.Struct):
    endpoint: str = ""
    replay_endpoint: str | None = None
    topic: str = ""
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"


async def read_facts(prober: Prober, settings: RenderSettings, given_events: EventSource | None) -> Facts:
    # The boot marks come first, so that a restart during the other probes shows as a change.
    add_on = await read_add_on(prober)
    page = await read_metrics(prober)
    model = await read_model(prober, settings)
    version = await _read_optional(prober, "/version", _Version)
    listed = await _read_event_sources(prober)
    ranks = sorted({*read_loads(page), *listed}) or [0]
    if given_events:
        listed = {rank: given_events.seen_from(prober.address, rank - ranks[0]) for rank in ranks}
    return Facts(
        model=model,
        add_on=add_on,
        vllm_version=version.version if version else None,
        started_at_s=read_start_time(page),
        has_metrics=bool(page),
        cache=_cache_shape(read_cache_config(page), len(ranks)),
        ranks={rank: listed.get(rank) for rank in ranks},
    )


async def read_add_on(prober: Prober) -> AddOn | None:
    answer = await prober.ask("/warmroute/info")
    return None if answer.is_refusal else answer.decode(AddOn)


async def read_metrics(prober: Prober) -> bytes:
    answer = await prober.ask("/metrics")
    if answer.status in (307, 308):  # where it is mounted as an application of its own
        answer = await prober.ask("/metrics/")
    return answer.body if answer.status == 200 else b""


async def read_model(prober: Prober, settings: RenderSettings) -> ServedModel:
    cards = (await prober.ask("/v1/models")).decode(_ModelList).data
    bases = [card for card in cards if card.parent is None]
    if not bases:
        raise ProbeError("/v1/models lists no model")
    checkpoint = _last_part(settings.model)
    named = [card for card in bases if card.id == settings.served_name] or [
        card for card in bases if checkpoint in (_last_part(card.id), _last_part(card.root or ""))
    ]
    card = (named or bases)[0]
    return ServedModel(
        name=card.id,
        root=card.root or card.id,
        is_named=bool(named),
        context_tokens=card.max_model_len if (card.max_model_len or 0) > 0 else None,
        adapters=frozenset(card.id for card in cards if card.parent is not None),
    )


def _last_part(name: str) -> str:
    return PurePosixPath(name).name.lower()


async def _read_optional(prober: Prober, path: str, shape: type[_T]) -> _T | None:
    answer = await prober.ask(path)
    try:
        return answer.decode(shape)
    except ProbeError:
        return None


async def _read_event_sources(prober: Prober) -> dict[int, EventSource]:
    sources = {}
    publishers = await _read_optional(prober, "/kv_event_sources", dict[int, _Publisher])
    for rank, publisher in (publishers or {}).items():
        endpoint, replay = publisher.endpoint, publisher.replay_endpoint
        if replay and (not is_endpoint(replay) or is_foreign_loopback(replay, prober.address)):
            replay = None
        is_on = publisher.enable_kv_cache_events and publisher.publisher != "null"
        if is_on and is_endpoint(endpoint) and not is_foreign_loopback(endpoint, prober.address):
            sources[rank] = EventSource(endpoint, replay, publisher.topic).seen_from(prober.address)
    return sources


def _cache_shape(config: dict[str, str], rank_count: int) -> CacheShape:
    def count(label: str) -> int:
        text = config.get(label, "")
        return int(text) if text.isdecimal() and len(text) < 16 else 0

    block_tokens = count("block_size") or _ASSUMED_BLOCK_TOKENS
    # vLLM adds up the blocks of all ranks, but gives the size in tokens for one.
    blocks = count("kv_cache_size_tokens") // block_tokens or count("num_gpu_blocks") // rank_count
    return CacheShape(
        block_tokens=block_tokens,
        capacity_blocks=blocks or max(_ASSUMED_CACHE_TOKENS // block_tokens, 1),
        is_reported=bool(count("block_size") and blocks),
        prefix_caching=config.get("enable_prefix_caching") != "False",
    )
