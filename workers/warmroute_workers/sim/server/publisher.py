"""One rank's KV events on vLLM's two ZMQ sockets."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import msgspec
import zmq
import zmq.asyncio

from warmroute.errors import SetupError
from warmroute.request import JsonObject

_TOPIC = b"kv"
_END_OF_REPLAY = b"\xff" * 8
_HIGH_WATER_MARK = 100_000


class Publisher:
    def __init__(self, rank: int, endpoint: str, replay_endpoint: str, replay_batches: int) -> None:
        self.source: JsonObject = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": _as_listed(endpoint),
            "replay_endpoint": _as_listed(replay_endpoint),
            "buffer_steps": replay_batches,
            "hwm": _HIGH_WATER_MARK,
            "max_queue_size": _HIGH_WATER_MARK,
            "topic": _TOPIC.decode(),
        }
        self._rank = rank
        self._next_sequence = 0
        self._batches: deque[tuple[bytes, bytes]] = deque(maxlen=replay_batches)
        self._live: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
        self._replay = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        for socket, address in ((self._live, endpoint), (self._replay, replay_endpoint)):
            socket.hwm, socket.linger = _HIGH_WATER_MARK, 0
            try:
                socket.bind(address)
            except zmq.ZMQError as error:
                raise SetupError(f"cannot publish KV events on {address}: {error.strerror}") from None
        self._replaying = asyncio.create_task(self._answer_replays())

    def publish(self, events: Sequence[JsonObject], *, drop: bool, garble: bool) -> None:
        sequence = self._next_sequence.to_bytes(8, "big")
        payload = msgspec.msgpack.encode([time.time(), events, self._rank])
        self._next_sequence += 1
        self._batches.append((sequence, payload))
        if not drop:
            self._live.send_multipart([_TOPIC, sequence, payload[: len(payload) // 2] if garble else payload])

    def close(self) -> None:
        self._replaying.cancel()
        self._live.close()
        self._replay.close()

    async def _answer_replays(self) -> None:
        while True:
            client, *request = await self._replay.recv_multipart()
            if len(request) != 2:
                continue
            start = int.from_bytes(request[1], "big")
            for sequence, payload in list(self._batches):
                if int.from_bytes(sequence, "big") >= start:
                    await self._replay.send_multipart([client, b"", _TOPIC, sequence, payload])
            await self._replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


def _as_listed(endpoint: str) -> str:
    """The endpoint as vLLM lists it: with a wildcard for the host, since a host would mean that vLLM connects
    there.
    """
    return f"tcp://*:{endpoint.rpartition(':')[2]}" if endpoint.startswith("tcp://") else endpoint
