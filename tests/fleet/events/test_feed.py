"""The feed against a scripted publisher on real ZMQ sockets."""

import asyncio
import logging
import random
import tempfile

import pytest
import zmq
import zmq.asyncio

from tests.support.cluster import free_port
from tests.support.kv_events import MODEL, capture, payload_of, prefix_of, removed, stored
from warmroute.fleet.engines.vllm.events import decode_batch
from warmroute.fleet.events import feed, sockets
from warmroute.fleet.events.feed import EventFeed
from warmroute.routing.cache.index import CacheIndex


def block(number):
    return stored([number], [number] * 4)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Worker:
    """vLLM's two sockets, and the feed that follows them."""

    def __init__(self, folder):
        self.endpoint, self.replay_endpoint = f"ipc://{folder}/live", f"ipc://{folder}/replay"
        self.replay_has_topic = self.replay_answers = True
        self.replay_drops = set()  # each is dropped once
        self.index = CacheIndex(MODEL, 4, 10_000, True)
        self.feed = self.live = None

    def boot(self, *, connects=False):
        self.buffer = {}
        self.live = zmq.asyncio.Context.instance().socket(zmq.XPUB)
        self.replay = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self.live.hwm = self.replay.hwm = 0
        (self.live.connect if connects else self.live.bind)(self.endpoint)
        self.replay.bind(self.replay_endpoint)
        self._answering = asyncio.create_task(self._answer())

    def stop(self):
        self._answering.cancel()
        self.live.close(0)
        self.replay.close(0)

    async def follow(self, *, with_replay=True):
        self.feed = EventFeed(
            self.index, self.endpoint, self.replay_endpoint if with_replay else None, "kv", decode_batch
        )
        self.feed.start()
        await self.subscribed()

    async def subscribed(self):
        await asyncio.wait_for(self.live.recv(), 30)
        await until(lambda: self.feed.connected)

    def lose(self, sequence, *events):
        self.buffer[sequence] = payload_of(*events)

    def publish(self, sequence, *events):
        self.lose(sequence, *events)
        self.send(sequence, self.buffer[sequence])

    def send(self, sequence, payload):
        self.live.send_multipart([b"kv", sequence.to_bytes(8, "big"), payload])

    async def holds(self, *numbers):
        """Waits for the last of these blocks, and then requires exactly these."""
        await until(lambda: self.index.cached_tokens(prefix_of([numbers[-1]] * 5)))
        held = [number for number in range(10) if self.index.cached_tokens(prefix_of([number] * 5))]
        assert (held, self.index.block_count) == (sorted(numbers), len(numbers))

    async def _answer(self):
        while True:
            client, _, start = await self.replay.recv_multipart()
            if not self.replay_answers:
                continue
            head = [client, b"", b"kv"] if self.replay_has_topic else [client, b""]
            for sequence, payload in sorted(self.buffer.items()):
                if sequence in self.replay_drops:
                    self.replay_drops.remove(sequence)
                elif sequence >= int.from_bytes(start, "big"):
                    self.replay.send_multipart([*head, sequence.to_bytes(8, "big"), payload])
            self.replay.send_multipart([*head, b"\xff" * 8, b""])


@pytest.fixture
async def unbooted(caplog):
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket
        worker = Worker(folder)
        yield worker
        await worker.feed.close()
        worker.stop()
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
async def worker(unbooted):
    unbooted.boot()
    return unbooted


@pytest.mark.parametrize("replay_has_topic", [True, False])
async def test_a_gap_is_repaired_in_order_and_nothing_is_applied_twice(worker, replay_has_topic):
    worker.replay_has_topic = replay_has_topic
    await worker.follow()
    worker.publish(0, block(1))
    worker.publish(1, block(2))
    worker.lose(2, block(3))
    worker.publish(3, removed(3))
    worker.publish(4, block(4))
    worker.send(1, worker.buffer[1])
    await worker.holds(1, 2, 4)
    worker.publish(5, block(5))
    await worker.holds(1, 2, 4, 5)
    assert (worker.feed.batches, worker.feed.gaps, worker.feed.unrepaired_gaps) == (6, 1, 0)


@pytest.mark.parametrize("replay", ["absent", "silent", "rolled over"])
async def test_a_gap_that_cannot_be_repaired_clears_the_index(worker, replay, monkeypatch):
    await worker.follow(with_replay=replay != "absent")
    monkeypatch.setattr(sockets, "_REPLAY_SILENCE_S", 0.1 if replay == "silent" else 30)
    worker.replay_answers = replay != "silent"
    worker.publish(0, block(1))
    await worker.holds(1)
    worker.publish(2, block(2))
    worker.publish(3, block(3))
    await worker.holds(2, 3)
    assert (worker.feed.gaps, worker.feed.unrepaired_gaps) == (1, 1)


async def test_a_late_feed_catches_up_even_if_the_replay_itself_drops_batches(worker):
    for sequence in range(40, 44):
        worker.lose(sequence, block(sequence - 39))
    worker.replay_drops = {42}
    await worker.follow()
    await worker.holds(1, 2, 3, 4)
    assert worker.feed.unrepaired_gaps == 0


async def test_live_batches_that_a_long_replay_has_overtaken_are_not_a_restart(worker):
    await worker.follow()
    worker.publish(0, block(1))
    await worker.holds(1)
    worker.lose(1, block(2))
    for sequence in range(2, 1500):
        worker.publish(sequence)
    await until(lambda: worker.feed.batches >= 1500)
    worker.publish(1500, block(3))
    await worker.holds(1, 2, 3)
    assert worker.feed.batches == 1501


async def test_a_lost_last_batch_is_fetched_though_no_other_follows(worker, monkeypatch):
    monkeypatch.setattr(feed, "_QUIET_S", 0.02)
    await worker.follow()
    worker.publish(0, block(1))
    await worker.holds(1)
    claim = worker.index.dispatched(prefix_of([2] * 5), 0)
    worker.lose(1, removed(1), block(2), block(3))
    worker.index.settled(claim, 0, ran=True, cached_tokens=0)
    await worker.holds(2, 3)


@pytest.mark.parametrize("first_seen", [0, 1])
async def test_a_sequence_that_goes_back_is_a_restart(worker, first_seen):
    await worker.follow()
    worker.publish(40, block(1))
    worker.publish(41, block(2))
    await worker.holds(1, 2)
    worker.buffer.clear()
    worker.lose(0, block(3))
    worker.publish(first_seen, block(3 + first_seen))
    await worker.holds(*range(3, 4 + first_seen))


@pytest.mark.parametrize("with_replay", [True, False])
async def test_a_restart_is_noticed_though_it_is_silent_and_the_numbers_go_on(worker, with_replay):
    await worker.follow(with_replay=with_replay)
    worker.publish(3, block(1))
    worker.publish(4, block(2))
    await worker.holds(1, 2)
    worker.stop()
    await until(lambda: not worker.feed.connected)
    worker.boot()
    worker.lose(4)
    await worker.subscribed()
    assert worker.index.block_count == 0
    worker.publish(5, block(3))
    await worker.holds(3)


async def test_a_dropped_connection_to_the_same_engine_loses_nothing(worker):
    await worker.follow()
    worker.publish(0, block(1))
    await worker.holds(1)
    worker.buffer = {0: worker.buffer[0]}
    worker.index.dispatched(prefix_of([2] * 5), 0)  # no replay could bring this back
    worker.live.close(0)
    await until(lambda: not worker.feed.connected)
    worker.lose(1, block(3))
    worker.live = zmq.asyncio.Context.instance().socket(zmq.XPUB)
    worker.live.bind(worker.endpoint)
    await worker.holds(1, 2, 3)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_publisher_that_connects_is_heard(unbooted, host):
    unbooted.endpoint = f"tcp://{host}:{free_port()}"
    unbooted.boot(connects=True)
    unbooted.lose(0, block(1))
    await unbooted.follow()
    unbooted.publish(1, block(2))
    await unbooted.holds(1, 2)


async def test_a_port_that_no_publisher_connects_to_is_left_for_the_worker(unbooted, monkeypatch):
    monkeypatch.setattr(sockets, "_BIND_TRIAL_S", 0.2)
    unbooted.endpoint = f"tcp://127.0.0.1:{free_port()}"
    unbooted.feed = EventFeed(unbooted.index, unbooted.endpoint, None, "", decode_batch)
    unbooted.feed.start()

    def boots():
        try:
            unbooted.boot()
        except zmq.ZMQError:
            unbooted.live.close(0)
            unbooted.replay.close(0)
            return False
        return True

    for _ in range(2):  # at first, and after the worker has been away
        await asyncio.sleep(0.3)
        await until(boots)
        await unbooted.subscribed()
        unbooted.stop()
        await until(lambda: not unbooted.feed.connected)


async def test_real_frames_with_a_lost_first_batch(worker):
    lines = capture("routing/cache/captures/kv-events-0.32.0.jsonl")
    worker.index = CacheIndex(MODEL, 32, 13, True)
    await worker.follow()
    worker.buffer[0] = next(line["frames"][-1] for line in lines if line["kind"] == "replay_reply")
    worker.live.send_multipart(next(line["frames"] for line in lines if line["kind"] == "pub"))
    await until(lambda: worker.feed.batches == 2)
    assert worker.index.cached_tokens(prefix_of([*range(1000, 1064), *range(2000, 2040)])) == 96


async def test_a_garbled_batch_is_fetched_again(worker):
    await worker.follow()
    worker.publish(0, block(1))
    worker.lose(1, block(2))
    worker.send(1, worker.buffer[1][:-5])
    await worker.holds(1, 2)
    assert worker.feed.bad_frames == 1


async def test_the_feed_survives_fuzzed_frames(worker):
    chance = random.Random(0)
    samples = [line["frames"] for line in capture("routing/cache/captures/kv-events-0.32.0.jsonl")]
    payloads = [frames[-1] for frames in samples if frames]
    payloads.append(payload_of(list(block(1).values()), list(removed(1).values())))
    await worker.follow(with_replay=False)
    for sequence in range(3000):
        payload = bytearray(chance.choice(payloads))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(payload) if sequence % 2 else 60)
            payload[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        number = chance.randbytes(chance.choice([0, 7, 8])) if sequence % 10 == 0 else sequence.to_bytes(8)
        worker.live.send_multipart([b"kv", number, bytes(payload)][: chance.choice([1, 2, *[3] * 20])])
    worker.publish(0, block(1))
    await worker.holds(1)
    assert worker.feed.bad_frames > 500
    assert worker.feed.batches > 100


async def test_a_burst_lets_other_tasks_run(worker):
    await worker.follow()
    for sequence in range(200):
        worker.publish(sequence, stored(range(1, 101), range(400)), *map(removed, range(100, 0, -1)))
    progress = set()
    while worker.feed.batches < 200:
        progress.add(worker.feed.batches)
        await asyncio.sleep(0)
    assert len(progress) > 10
