"""Follows one prompt into a worker's cache, through its events, and back as a hit. For `warmroute doctor`."""

import asyncio
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Callable
from math import gcd

import msgspec

from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.base import Engine
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.engines.smallest import SmallestRequest
from warmroute.fleet.events.feed import EventFeed
from warmroute.fleet.verify.verification import Finding, Level
from warmroute.reply import WorkerUsage
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.keys import KeyCache, root_key

_EVENT_WAIT_S = 3.0
_BLOCKS = 3
_COARSE_STEP_TOKENS = 256  # below this, a finer match unit saves too little to pay for its memory
_MATCH_UNIT_TOKENS = 64
_RETENTION_TOKENS = 8192


async def check_cache(
    prober: Prober,
    info: WorkerInfo,
    trial: SmallestRequest,
    rank: int,
    timeout_s: float,
    engine: Engine,
) -> list[Finding]:
    token_count = _BLOCKS * info.cache.block_tokens + 1
    if not trial.route.generates or token_count >= (info.model.context_tokens or 1 << 30):
        return []
    trial = msgspec.structs.replace(trial, ids=(trial.ids * token_count)[:token_count])
    salt = secrets.token_hex(8)
    is_parallel = len(info.ranks) > 1

    async def send() -> WorkerUsage | None:
        answer = await trial.run(prober, timeout_s=timeout_s, rank=info.place_of(rank), salt=salt)
        return trial.read(answer).usage

    findings = []
    if source := info.ranks[rank]:
        index = info.new_index(trial.model_name, rank)
        prefix = KeyCache().prefix(root_key(trial.model_name, None, salt), array("I", trial.ids))
        feed = EventFeed(index, source.endpoint, source.replay_endpoint, source.topic, engine.decode_events)
        feed.start()
        try:
            await _wait_until(lambda: feed.connected)
            await send()
            await _wait_until(lambda: not feed.connected or index.cached_tokens(prefix) > 0)
            findings.append(_judge_events(feed, source.endpoint, index.cached_tokens(prefix) > 0))
            if index.block_count:
                findings += describe_cache(index.layout)
        finally:
            await feed.close()
    else:
        await send()
    findings += _judge_hit(await send(), token_count)
    return (
        [Finding(each.level, f"rank {rank}: {each.text}") for each in findings] if is_parallel else findings
    )


def describe_cache(layout: CacheLayout) -> list[Finding]:
    """What kind of cache a worker has, and what would make it hit more."""
    kinds = [_describe_group(group, count) for group, count in Counter(layout.groups).items()]
    text = f"its cache has {', and '.join(kinds)}. A hit is a multiple of {layout.step_tokens:,} tokens"
    findings = [Finding(Level.OK, text + (", and needs a checkpoint there" if layout.is_hybrid else ""))]
    others = {group.kind for group in layout.other_groups.values()}
    advice = []
    if others - {"full"} == {"state"} and layout.step_tokens >= _COARSE_STEP_TOKENS:
        advice.append(
            f"each turn computes up to {layout.step_tokens:,} tokens again. It would hit more with "
            f"--prefix-match-unit {gcd(layout.step_tokens, _MATCH_UNIT_TOKENS)}"
        )
    if layout.drops_last_block:
        advice.append("with EAGLE or MTP it computes the last block of each hit again. vLLM 0.33 does not")
    findings += [Finding(Level.WARNING, each) for each in advice]
    if "window" in others and "state" not in others:
        interval = -(-_RETENTION_TOKENS // layout.boundary_tokens) * layout.boundary_tokens
        text = (
            "by default a prompt that parts from another halfway finds no checkpoint. If many misses have "
            f"the cause checkpoint, trade memory for hits: --prefix-cache-retention-interval {interval}"
        )
        findings.append(Finding(Level.OK, text))
    return findings


def _describe_group(group: CacheGroup, count: int) -> str:
    kind = {
        "full": "full attention",
        "window": f"a sliding window of {group.span_tokens:,} tokens",
        "chunked": "chunked attention",
        "state": "recurrent state",
    }[group.kind]
    return f"{count} group{'s' * (count > 1)} of {kind} in blocks of {group.block_tokens:,}"


def _judge_events(feed: EventFeed, endpoint: str, announced: bool) -> Finding:
    if announced:
        return Finding(Level.OK, f"its KV events flow from {endpoint}")
    if not feed.connected:
        problem = (
            f"nothing answers at {endpoint}, where its KV events should be. An ipc:// socket serves only "
            "its own machine, and a worker listens on a tcp:// one only if the host is *"
        )
    elif feed.batches or feed.bad_frames:
        problem = f"the KV events at {endpoint} do not show a test prompt; they may be another worker's"
    else:
        problem = f"it ran a test prompt but sent no KV events at {endpoint}"
    return Finding(Level.WARNING, f"{problem}. It is routed by history meanwhile")


def _judge_hit(usage: WorkerUsage | None, token_count: int) -> list[Finding]:
    details = usage.prompt_tokens_details if usage else None
    if details is None or details.cached_tokens is None:
        return []
    level = Level.OK if details.cached_tokens else Level.WARNING
    return [Finding(level, f"a repeated prompt found {details.cached_tokens} of {token_count} tokens cached")]


async def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _EVENT_WAIT_S
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
