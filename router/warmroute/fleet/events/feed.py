"""Keeps an index in step with one rank's KV events: every batch in order and once, or a fresh start."""

import asyncio
import contextlib
import logging
import math
import time
from array import array
from collections.abc import Callable

import zmq
from xxhash import xxh3_64_intdigest

from warmroute.fleet.events.sockets import Subscription, replay
from warmroute.fleet.events.time_share import loop_time_share
from warmroute.routing.cache.events import Batch
from warmroute.routing.cache.index import CacheIndex

_log = logging.getLogger(__name__)

_EVENTS_AT_ONCE = 1024
_RECEIVING_S = 10e-6  # charged for every message, so that a flood of useless ones also takes turns
_QUIET_S = 0.5
_REMEMBERED_BATCHES = 1024


class EventFeed:
    def __init__(
        self,
        index: CacheIndex,
        endpoint: str,
        replay_endpoint: str | None,
        topic: str,
        decode: Callable[[bytes], Batch | None],
    ) -> None:
        self.batches = 0
        self.gaps = 0
        self.unrepaired_gaps = 0
        self.bad_frames = 0
        self.lag_s = 0.0
        self._index = index
        self._endpoint = endpoint
        self._replay_endpoint = replay_endpoint
        self._topic = topic
        self._decode = decode
        self._task: asyncio.Task[None] | None = None
        self._subscription: Subscription | None = None
        self._connection_count = 0  # of the subscription, when we last caught up
        self._replay_answers = True
        self._wants_replay = False
        self._awake = asyncio.Event()
        self._share = loop_time_share()
        self._working_since = 0.0
        self._next = 0  # the sequence number that we need; 0 until a first batch is in
        self._last_live = -1
        self._has_missed_batches = False  # of this run of the engine
        # vLLM sends no boot id. Payloads hold a time, so they tell a repeat from a restart.
        self._digests = array("Q", bytes(8 * _REMEMBERED_BATCHES))

    @property
    def connected(self) -> bool:
        """Whether the stream is connected and we have caught up with it."""
        live = self._subscription
        return live is not None and live.connected and live.connection_count == self._connection_count

    @property
    def was_lost(self) -> bool:
        """Whether it has been connected and is not now. A worker's death shows here before any probe."""
        return self._connection_count > 0 and not self.connected

    @property
    def has_all_batches(self) -> bool:
        """Before a first batch, only an empty replay shows that the engine has sent none."""
        knows_start = self._next > 0 or (self._replay_endpoint is not None and self._replay_answers)
        return self.connected and knows_start and not self._has_missed_batches

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        try:
            self._subscription = Subscription(self._endpoint, self._topic, self._awake.set)
        except zmq.ZMQError as error:
            _log.warning("cannot subscribe to KV events at %s: %s", self._endpoint, error.strerror)
            return
        watch = asyncio.create_task(self._watch_for_lost_ending())
        try:
            while True:
                try:
                    await self._follow(self._subscription)
                except Exception:
                    _log.exception("KV events from %s: starting over", self._endpoint)
                    self._index.clear()
                    self._has_missed_batches = True
                    await asyncio.sleep(_QUIET_S)
        finally:
            watch.cancel()
            self._subscription.close()
            self._subscription = None

    async def _follow(self, live: Subscription) -> None:
        while True:
            if (connection_count := live.connection_count) != self._connection_count:
                await self._catch_up()
                self._connection_count = connection_count
            elif frames := live.take():
                await self._start_work()
                await self._take_live(frames)
            elif self._wants_replay:
                self._wants_replay = False
                await self._replay()
            else:
                self._awake.clear()
                await self._awake.wait()

    async def _watch_for_lost_ending(self) -> None:
        """A lost batch shows only when the next one comes, and an idle worker sends none."""
        while True:
            batches, was_awaited = self.batches, self._index.awaits_events
            await asyncio.sleep(_QUIET_S)
            if was_awaited and batches == self.batches and self._replay_answers and self.connected:
                self._wants_replay = True
                self._awake.set()

    async def _catch_up(self) -> None:
        """After connecting. A restarted engine is silent, and may even go on with the expected number."""
        if self._next and not await self._is_same_engine():
            self._start_over()
        await self._replay()

    async def _is_same_engine(self) -> bool:
        if self._replay_endpoint is None:
            return False
        with contextlib.suppress(TimeoutError, zmq.ZMQError):
            async with contextlib.aclosing(replay(self._replay_endpoint, self._next - 1)) as answer:
                async for frames in answer:
                    message = self._parse(frames)
                    return message is not None and self._was_applied(*message)
        return False

    async def _take_live(self, frames: list[bytes]) -> None:
        if (message := self._parse(frames)) is None:
            return
        sequence, payload = message
        if sequence < self._next:
            if self._was_applied(sequence, payload) or self._was_replayed_long_ago(sequence):
                return
            self._start_over()
        self._last_live = sequence
        if sequence > self._next:
            await self._close_gap(sequence)
            if sequence < self._next:
                return
        if batch := self._decode(payload):
            lag_s = time.time() - batch.timestamp
            self.lag_s = max(lag_s, 0.0) if math.isfinite(lag_s) else 0.0
            await self._apply(sequence, payload, batch)
        else:
            self.bad_frames += 1
            await self._replay()
            self._has_missed_batches |= sequence >= self._next
            self._next = max(self._next, sequence + 1)  # one unreadable batch is drift, which heals

    async def _close_gap(self, sequence: int) -> None:
        is_joining = not self._next
        self.gaps += 1
        await self._replay()
        if self._next < sequence and not is_joining:
            self._lose_batches()

    async def _replay(self) -> None:
        """Apply what the worker has buffered from our place on. Live batches wait in their socket."""
        if self._replay_endpoint is None:
            return
        try:
            while await self._replay_once(self._replay_endpoint):
                pass
            self._replay_answers = True
        except (TimeoutError, zmq.ZMQError):
            self._replay_answers = False

    async def _replay_once(self, endpoint: str) -> bool:
        """True if the answer had a hole, as when the worker's socket overflows, and is worth another."""
        start = self._next
        async with contextlib.aclosing(replay(endpoint, start)) as answer:
            async for frames in answer:
                await self._start_work()
                message = self._parse(frames)
                if message is None or message[0] < self._next:
                    continue
                sequence, payload = message
                if sequence > self._next and self._next > start:
                    return True
                if sequence > self._next > 0:
                    self._lose_batches()
                await self._apply(sequence, payload, self._decode(payload))
        return False

    async def _apply(self, sequence: int, payload: bytes, batch: Batch | None) -> None:
        self._has_missed_batches |= sequence > self._next or batch is None
        self._next = sequence + 1
        self._digests[sequence % _REMEMBERED_BATCHES] = xxh3_64_intdigest(payload, sequence)
        if batch is None:
            self.bad_frames += 1
            return
        for start in range(0, len(batch.events), _EVENTS_AT_ONCE):
            if start:
                self._end_work()
                await self._start_work()
            self._index.apply(batch.events[start : start + _EVENTS_AT_ONCE], time.monotonic())
        self.batches += 1
        self._end_work()

    def _parse(self, frames: list[bytes]) -> tuple[int, bytes] | None:
        """The sequence number and the payload. Whether a topic precedes them depends on the version."""
        if len(frames) < 2 or len(frames[-2]) != 8 or frames[-2][0] > 127:
            self.bad_frames += 1
            return None
        return int.from_bytes(frames[-2], "big"), frames[-1]

    def _was_applied(self, sequence: int, payload: bytes) -> bool:
        return self._digests[sequence % _REMEMBERED_BATCHES] == xxh3_64_intdigest(payload, sequence)

    def _was_replayed_long_ago(self, sequence: int) -> bool:
        return 0 <= self._last_live < sequence < self._next - _REMEMBERED_BATCHES

    def _lose_batches(self) -> None:
        self.unrepaired_gaps += 1
        _log.warning("KV events from %s were lost, so its index starts over", self._endpoint)
        self._index.clear()

    def _start_over(self) -> None:
        _log.info("KV events from %s have restarted", self._endpoint)
        self._index.clear()
        self._next, self._last_live, self._has_missed_batches = 0, -1, False
        self._digests = array("Q", bytes(8 * _REMEMBERED_BATCHES))

    async def _start_work(self) -> None:
        if self._share.left_s <= 0:
            await self._share.next_turn()
        self._share.left_s -= _RECEIVING_S
        self._working_since = time.monotonic()

    def _end_work(self) -> None:
        self._share.charge(self._working_since)
