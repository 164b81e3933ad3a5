"""What a worker says about itself, whatever its engine."""

from typing import Annotated, Literal

import msgspec

from warmroute.fleet.client.address import EventSource
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.index import CacheIndex

ASSUMED_BLOCK_TOKENS = 16
ASSUMED_CACHE_TOKENS = 1 << 20  # generous: too small a guess would hold requests back for no reason

Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 60)]
Port = Annotated[int, msgspec.Meta(gt=0, lt=65536)]
Role = Literal["both", "prefill", "decode"]


class SideChannel(msgspec.Struct, frozen=True):
    """Where peers ask rank 0 for KV. Each further rank listens one port higher."""

    port: Port
    host: str | None = None  # None: the worker's own


class AddOn(msgspec.Struct, frozen=True):
    """What warmroute's add-on inside a worker reports. An older add-on leaves the later fields out."""

    render_version: Annotated[str, msgspec.Meta(pattern=r"^[ -~]{1,200}\Z")]  # it goes into a header
    boot_id: str | None = None
    simulated: bool = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    priority_policy: bool | None = None
    hand_over_lease_s: Annotated[float, msgspec.Meta(ge=0)] | None = None
    checks_lease: bool | None = None
    max_sequences: Count | None = None
    role: Role | None = None
    cpu_tier_bytes: Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)] | None = None
    peer_pull: SideChannel | None = None
    packed_ids: bool | None = None
    weights_id: str | None = None
    commit: str | None = None  # on the hub, of the files that gave `render_version`


class ServedModel(msgspec.Struct, frozen=True):
    name: str
    root: str  # the checkpoint that it was loaded from
    is_named: bool  # whether its name or checkpoint matches the router's model
    context_tokens: int | None
    adapters: dict[str, str | None]  # the LoRA adapters that it has loaded, with their paths if it tells
    owner: str | None = None  # engines put their own name here


class CacheShape(msgspec.Struct, frozen=True):
    block_tokens: int
    capacity_blocks: int  # of each rank, for all cache groups together
    is_reported: bool  # False if the sizes are our guess
    prefix_caching: bool
    match_unit_tokens: int = 0
    drops_last_block: bool = False  # as far as can be told before a reply shows it


class Parsers(msgspec.Struct, frozen=True):
    tool: str | None
    reasoning: str | None


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    model: ServedModel
    add_on: AddOn | None
    vllm_version: str | None
    started_at_s: float | None
    has_metrics: bool
    cache: CacheShape
    ranks: dict[int, EventSource | None]  # each data-parallel rank, and where its KV events are
    engine: str = "vLLM"  # for people to read
    engine_version: str | None = None
    parsers: Parsers | None = None  # None: not told
    max_sequences: int | None = None  # that each rank runs at once
    priority_sign: int = 0  # 1 if a lower number goes first, -1 if a higher one, 0 if it serves by arrival
    capacity_tokens: int | None = None  # of each rank, where it is told in tokens
    cpu_tier_blocks: int = 0  # of each rank, where it is told; otherwise the index learns it
    reserved_blocks: int = 1  # which the engine never gives to a request
    kv_format: str = ""  # KV can move only between workers whose formats are equal

    @property
    def boot(self) -> str | float | None:
        """A value that differs after each restart. None if the worker offers none."""
        return (self.add_on and self.add_on.boot_id) or self.started_at_s

    def new_index(self, model_name: str, rank: int, chunk_tokens: int | None = None) -> CacheIndex:
        """An empty mirror of one rank's cache. Its events will show the cache's groups."""
        cache = self.cache
        layout = CacheLayout(
            (CacheGroup("full", cache.block_tokens),),
            cache.match_unit_tokens,
            drops_last_block=cache.drops_last_block,
        )
        return CacheIndex(
            model_name,
            cache.block_tokens,
            cache.capacity_blocks,
            bool(self.ranks[rank]),
            self.cpu_tier_blocks,
            capacity_tokens=self.capacity_tokens,
            reserved_blocks=self.reserved_blocks,
            layout=layout,
            chunk_tokens=chunk_tokens,
        )

    def place_of(self, rank: int) -> int | None:
        """How a request names a rank. A second machine may report ranks 4 to 7, but takes them as 0 to 3."""
        return list(self.ranks).index(rank) if len(self.ranks) > 1 else None


class RankLoad(msgspec.Struct):
    running: float = 0
    waiting: float = 0
    kv_usage: float = 0
    generated_tokens: float = 0
    cpu_tier_blocks: int = 0  # its size, where that is told
    cpu_tier_fill: float = 0  # the share of it that holds KV, where that is told


class LoadReport(msgspec.Struct):
    """One reading of a worker's metrics."""

    started_at_s: float | None
    loads: dict[int, RankLoad]  # by rank
