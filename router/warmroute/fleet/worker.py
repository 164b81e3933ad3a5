"""One worker as the router sees it.

The gateway reports how requests fare on it. But a failed request may be the request's own fault, so that
only puts the worker in doubt, and wakes its monitor. The monitor's probes then decide its health.
"""

import asyncio
import enum
import logging
import math
import time
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec.structs import replace

from warmroute.fleet.client.address import Address, host_for_peers
from warmroute.fleet.client.probe import ProbeError, Prober, one_line
from warmroute.fleet.engines.detect import usual_engine
from warmroute.fleet.engines.info import Role, WorkerInfo
from warmroute.fleet.engines.model_list import read_adapter_names, read_model
from warmroute.fleet.engines.worker_request import Pull
from warmroute.fleet.events.feed import EventFeed
from warmroute.fleet.rank import Rank
from warmroute.fleet.verify.verification import Level, Verdict
from warmroute.loopback import is_loopback
from warmroute.request import JsonObject
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.target import Target
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

_PROVEN_FAILURES_TO_EJECT = 3


class WorkerState(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"
    PAUSED = "paused"
    DRAINING = "draining"
    DOWN = "down"
    EJECTED = "ejected"
    MISMATCH = "mismatch"


class Abortable(Protocol):
    def abort(self, reason: str) -> None: ...


class Worker:
    def __init__(self, address: Address, model_name: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.url = address.url
        self.prober = Prober(address, None)
        self.prefill_only = False  # as the operator listed it
        self.engine = usual_engine()
        self.model_name = model_name
        self.info: WorkerInfo | None = None
        self.verdict = Verdict()
        self.ranks: list[Rank] = []

        # Written as requests run.
        self.exchanges: set[Abortable] = set()  # the open requests
        self.progress_count = 0  # rises whenever a reply brings something
        self.failures_in_a_row = 0
        self.doubts = 0  # signs of trouble since a round of probes last found it well
        self.probe_now = asyncio.Event()  # wakes the monitor before its next round
        self._proven_failures = 0  # requests that failed here, and that another worker then served

        # Written by its monitor.
        self.health = WorkerState.STARTING  # `state` adds what the fleet has decided
        self.health_changes = 0
        self._health_reason = "not probed yet"
        self.is_paused = False  # by a trainer, who is changing its weights
        self.paused_at_s = -math.inf  # when that was last seen, by time.monotonic

        # Written by its fleet.
        self.takes_traffic = False  # it is ready, or it is paused and no other is ready
        self.drained_because: str | None = None
        self.objection: str | None = None  # why it must not serve beside the other workers
        self.fleet_warnings: list[str] = []
        self.disputed_adapters: frozenset[str] = frozenset()  # those that workers load from different paths
        self.adapter_changes = 0
        self._on_change = on_change

    @property
    def state(self) -> WorkerState:
        if self.drained_because:
            return WorkerState.DRAINING
        if self.health is not WorkerState.READY:
            return self.health
        if self.objection:
            return WorkerState.MISMATCH
        return WorkerState.PAUSED if self.is_paused else WorkerState.READY

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.drained_because, self._health_reason or self.objection)))

    @property
    def targets(self) -> list[Target]:
        return [rank.target for rank in self.ranks]

    @property
    def feeds(self) -> list[EventFeed]:
        return [rank.feed for rank in self.ranks if rank.feed]

    @property
    def inflight(self) -> int:
        # Neither count is enough: the scheduler counts a request before it is sent, and forgets at a restart.
        return max(len(self.exchanges), sum(target.inflight for target in self.targets))

    @property
    def lent(self) -> int:
        """Requests on other workers that may still be pulling KV from this one."""
        return sum(target.lent for target in self.targets)

    @property
    def capabilities(self) -> Capabilities:
        info, channel = self.info, self.side_channel
        if info is None:
            return Capabilities()
        # KV moves only between workers of equal kv_format, so two more conditions go into that.
        # A worker that we reach on loopback is out of reach for peers elsewhere.
        reach = " on loopback" if is_loopback(self.address.host) else ""
        # And nothing else would keep an adapter's KV from going to other weights of the same name.
        adapters = sorted(each for each in info.model.adapters.items() if each[0] in self.disputed_adapters)
        return Capabilities(
            max_sequences=info.max_sequences,
            role=self.role,
            peer_pull=channel is not None,
            kv_format=info.kv_format + reach + "".join(map(repr, adapters)),
        )

    @property
    def role(self) -> Role | None:
        """Which side of a hand-over it takes. None if it has no connector, or might read one too late."""
        add_on = self.info.add_on if self.info else None
        if add_on is None:
            return None
        if add_on.role == "prefill" or (self.prefill_only and add_on.role == "both"):
            return "prefill"
        return add_on.role if add_on.checks_lease else None

    @property
    def serves_replies(self) -> bool:
        return not self.prefill_only and self.role != "prefill"

    @property
    def is_sound(self) -> bool:
        """Whether it is alive, verified and fits the fleet. It may be draining."""
        return self.health is WorkerState.READY and not self.objection

    @property
    def side_channel(self) -> Pull | None:
        """Where peers ask its rank 0 for KV."""
        told = self.info.add_on.peer_pull if self.info and self.info.add_on else None
        host = told and host_for_peers(told.host, self.address)
        return Pull(host, told.port) if told and host else None

    def pull_source(self, rank: int | None) -> Pull | None:
        """Where to pull a rank's KV from. None if in doubt, since a pull from a dead worker takes 30 s."""
        channel = self.side_channel
        source = next((each for each in self.ranks if each.target.rank == rank), None)
        if channel is None or source is None or self.doubts or self.is_paused or not self.is_sound:
            return None
        if source.feed and source.feed.was_lost:
            return None
        return Pull(channel.host, channel.port + source.number)

    async def set_adapter(self, name: str, path: str | None) -> None:
        """Loads a LoRA adapter, or without a path unloads it. Raises ProbeError."""
        refusal = await self.engine.set_adapter(self.prober, name, path)
        # A refusal is no failure if another replica has just made the same change.
        if refusal and (name in await read_adapter_names(self.prober)) != bool(path):
            raise ProbeError(refusal)
        self.adapter_changes += 1
        if self.info:
            others = {each: at for each, at in self.info.model.adapters.items() if each != name}
            model = replace(self.info.model, adapters=others | ({name: path} if path else {}))
            self.update_info(replace(self.info, model=model))

    async def read_adapters(self, settings: ModelSettings) -> None:
        """Learns of adapters that were loaded behind the router's back. Raises ProbeError."""
        changes, model = self.adapter_changes, await read_model(self.prober, settings)
        if self.info and changes == self.adapter_changes and model.adapters != self.info.model.adapters:
            self.adapter_changes += 1
            self.update_info(replace(self.info, model=replace(self.info.model, adapters=model.adapters)))

    @property
    def warnings(self) -> list[str]:
        found = [finding.text for finding in self.verdict.findings if finding.level is Level.WARNING]
        if self.health is WorkerState.READY:
            found += filter(None, (rank.event_warning() for rank in self.ranks))
        if self.info and self.info.add_on and self.info.add_on.peer_pull and not self.side_channel:
            found.append("it offers its KV on its own loopback only, so no peer pulls from it")
        return found + self.fleet_warnings

    def set_drained(self, reason: str | None) -> None:
        """A worker is often stopped during a drain, and probes take seconds to notice a host that is gone."""
        is_returning, self.drained_because = self.drained_because and not reason, reason
        if is_returning and self.health is WorkerState.READY and any(feed.was_lost for feed in self.feeds):
            self.set_health(WorkerState.DOWN, "its KV events ended while it was drained")

    def note_success(self) -> None:
        self.failures_in_a_row = self._proven_failures = 0

    def note_failure(self, reason: str) -> None:
        """A request failed here. The request may be to blame, so this only has the worker probed."""
        _log.debug("worker %s failed a request: %s", self.url, one_line(reason))
        self.failures_in_a_row += 1
        self.doubt()
        self.probe_now.set()

    def note_pause(self, is_paused: bool) -> None:
        if is_paused:
            self.paused_at_s = time.monotonic()
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            _log.info("worker %s %s", self.url, "is paused" if is_paused else "has resumed")
            self._on_change()

    def doubt(self) -> None:
        """A worker in doubt still gets requests, which can be retried, but no peer pulls KV from it."""
        self.doubts += 1
        if self.doubts == 1:
            self._on_change()

    def clear_doubts(self, doubts_before_probes: int) -> None:
        """Call it when probes have found it well. The doubts stay if another came while the probes ran."""
        if self.doubts and self.doubts == doubts_before_probes:
            self.doubts = 0
            self._on_change()

    def note_served_elsewhere(self, health_changes_at_failure: int) -> None:
        """Another worker served a request that failed here. That counts, unless it has recovered since."""
        if self.health is not WorkerState.READY or health_changes_at_failure != self.health_changes:
            return
        self._proven_failures += 1
        if self._proven_failures >= _PROVEN_FAILURES_TO_EJECT:
            self.set_health(WorkerState.EJECTED, "it fails requests that other workers serve")

    def note_mismatch(self, reason: str) -> None:
        """It answered 409, or ran another number of tokens than it was sent."""
        if self.health is WorkerState.READY:
            self.set_health(WorkerState.MISMATCH, one_line(reason))
            self.probe_now.set()

    def set_health(self, health: WorkerState, reason: str = "") -> None:
        if (health, reason) == (self.health, self._health_reason):
            return
        self.health, self._health_reason = health, reason
        self.health_changes += 1
        self.failures_in_a_row = self._proven_failures = 0
        level = logging.INFO if health in (WorkerState.READY, WorkerState.STARTING) else logging.WARNING
        _log.log(level, "worker %s is %s%s", self.url, health, reason and f": {reason}")
        self._on_change()

    def update_info(self, info: WorkerInfo) -> None:
        self.info = info
        self.model_name = info.model.name
        self._on_change()

    def abort_exchanges(self, reason: str) -> None:
        for exchange in list(self.exchanges):
            exchange.abort(reason)

    def describe(self) -> JsonObject:
        # `inflight` includes other replicas' requests, since operators wait for it to reach 0 after a drain.
        peer_inflight = sum(target.peer_inflight for target in self.targets)
        row = {
            "url": self.url,
            "state": self.state,
            "reason": self.reason,
            "inflight": self.inflight + peer_inflight + self.lent,
            "peer_inflight": peer_inflight,
            "render_version": self.verdict.render_version,
            "warnings": self.warnings,
            "ranks": [_describe_rank(rank) for rank in self.ranks],
            "role": "prefill" if self.prefill_only else self.role,
            "peer_pull": self.side_channel is not None,
            "in_doubt": bool(self.doubts),
        }
        return row | (_describe_info(self.info) if self.info else {})


def _describe_info(info: WorkerInfo) -> JsonObject:
    add_on = info.add_on
    return {
        "add_on": add_on is not None,
        "simulated": bool(add_on and add_on.simulated),
        "vllm_version": info.vllm_version,
        "model_name": info.model.name,
        "adapters": sorted(info.model.adapters),
        "context_tokens": info.model.context_tokens,
        "block_tokens": info.cache.block_tokens,
        "capacity_blocks": info.cache.capacity_blocks,
        "tool_parser": info.parsers and info.parsers.tool,
        "reasoning_parser": info.parsers and info.parsers.reasoning,
        "engine": info.engine,
        "engine_version": info.engine_version,
        "max_sequences": info.max_sequences,
        "priority_policy": bool(info.priority_sign),
        "cpu_tier_bytes": add_on and add_on.cpu_tier_bytes,
    }


def _describe_rank(rank: Rank) -> JsonObject:
    events = None
    if rank.feed and rank.source:
        events = {
            "endpoint": rank.source.endpoint,
            "connected": rank.feed.connected,
            "batches": rank.feed.batches,
            "gaps": rank.feed.gaps,
            "unrepaired_gaps": rank.feed.unrepaired_gaps,
            "bad_frames": rank.feed.bad_frames,
            "lag_s": rank.feed.lag_s,
        }
    return {
        "rank": rank.number,
        "inflight": rank.target.inflight,
        "inflight_tokens": rank.target.context_tokens,
        "cache_layout": msgspec.to_builtins(rank.target.index.layout),
        "indexed_blocks": rank.target.index.block_count,
        "offloaded_blocks": rank.target.index.offloaded_block_count,
        "index_complete": rank.is_index_complete,
        "gpu_tokens": rank.target.index.gpu_tokens,
        "gpu_capacity_tokens": rank.target.index.gpu_capacity_tokens,
        "cpu_tier_tokens": rank.cpu_tier_tokens,
        "cpu_tier_capacity_tokens": rank.cpu_tier_capacity_tokens,
        "cpu_tier_complete": rank.is_cpu_tier_complete,
        "disk_tier_tokens": rank.target.index.disk_tier_tokens,
        "running": rank.load and int(rank.load.running),
        "waiting": rank.load and int(rank.load.waiting),
        "kv_usage": rank.load and rank.load.kv_usage,
        "events": events,
    }
