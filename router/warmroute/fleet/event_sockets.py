"""Our ends of vLLM's two event sockets: the live stream and its replay buffer."""

import asyncio
import time
from collections.abc import AsyncGenerator

import zmq
from zmq.utils.monitor import parse_monitor_message

_QUEUED_BATCHES = 100_000  # as many as vLLM itself holds back
_MAX_FRAME_BYTES = 64 << 20
_END_OF_REPLAY = b"\xff" * 8
_REPLAY_SILENCE_S = 2.0  # an idle engine answers in 0.1 s
_BIND_TRIAL_S = 2.0  # a publisher that connects tries every 0.1 s


class _Inbox:
    """A socket read without blocking. pyzmq's asyncio sockets cost several times more for each message."""

    def __init__(self, socket: zmq.Socket[bytes], wake: asyncio.Event) -> None:
        self.socket = socket
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._on_signal)
        self._wake = wake

    def take(self) -> list[bytes] | None:
        """The next message. Only after None is it safe to wait, since ZMQ signals changes, not states."""
        try:
            return self.socket.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return None

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close(linger=0)

    def _on_signal(self) -> None:
        self.socket.get(zmq.EVENTS)  # clears the signal, which would otherwise spin the loop
        self._wake.set()


def _open(kind: int, endpoint: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.rcvhwm, socket.maxmsgsize, socket.linger = _QUEUED_BATCHES, _MAX_FRAME_BYTES, 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 2
    socket.ipv6 = "[" in endpoint
    return socket


async def _wait(wake: asyncio.Event, timeout_s: float) -> bool:
    """False if nothing happened in time."""
    wake.clear()
    timer = asyncio.get_running_loop().call_later(timeout_s, wake.set)
    deadline = time.monotonic() + 0.99 * timeout_s
    try:
        await wake.wait()
    finally:
        timer.cancel()
    return time.monotonic() < deadline


class Subscription:
    """The live stream.

    vLLM binds a wildcard endpoint, but connects to one that names a host. So if at first nothing listens
    and the address is ours, we listen for a moment. Later we never do: the port is then free only because
    the worker is restarting, and taking it would stop it from coming back.
    """

    def __init__(self, endpoint: str, topic: str) -> None:
        self.connected = False
        self.connection_count = 0
        self._endpoint = endpoint
        self._wake = asyncio.Event()
        self._bound_to: str | None = None
        self._trial_ends_at = time.monotonic() + _BIND_TRIAL_S if endpoint.startswith("tcp://") else 0.0
        self._live = _Inbox(_open(zmq.SUB, endpoint), self._wake)
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._news = asyncio.Event()
        self._monitor = _Inbox(self._live.socket.get_monitor_socket(watched), self._news)
        self._live.socket.subscribe(topic)
        self._watching = asyncio.create_task(self._watch())
        try:
            self._live.socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    def take(self) -> list[bytes] | None:
        return self._live.take()

    async def wait(self, timeout_s: float) -> bool:
        """Until a message may have come or the connection has changed. False if neither did in time."""
        woken = await _wait(self._wake, timeout_s)
        self._read_news()  # so that a new connection is known before its first message
        return woken

    def close(self) -> None:
        self._watching.cancel()
        self._live.socket.disable_monitor()
        self._monitor.close()
        self._live.close()

    async def _watch(self) -> None:
        while True:
            self._read_news()
            if self._bound_to and not self.connection_count and not self._on_trial():
                self._live.socket.unbind(self._bound_to)
                self._live.socket.connect(self._endpoint)
                self._bound_to = None
            await _wait(self._news, 0.1 if self._on_trial() else 60.0)

    def _read_news(self) -> None:
        while frames := self._monitor.take():
            event = parse_monitor_message(frames)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = True
                self.connection_count += 1
            elif event == zmq.EVENT_DISCONNECTED:
                self.connected = False
            elif self._on_trial() and not self._bound_to:
                self._listen()
            self._wake.set()

    def _on_trial(self) -> bool:
        return not self.connection_count and time.monotonic() < self._trial_ends_at

    def _listen(self) -> None:
        socket = self._live.socket
        socket.disconnect(self._endpoint)
        try:
            socket.bind(self._endpoint.replace("://localhost:", "://127.0.0.1:"))
            self._bound_to = socket.get_string(zmq.LAST_ENDPOINT)
        except zmq.ZMQError:  # another machine's address, or in use
            self._trial_ends_at = 0.0
            socket.connect(self._endpoint)


async def replay(endpoint: str, start: int) -> AsyncGenerator[list[bytes]]:
    """The buffered batches from sequence `start` on. Raises TimeoutError if the worker falls silent."""
    wake = asyncio.Event()
    inbox = _Inbox(_open(zmq.DEALER, endpoint), wake)  # a new one, so that no earlier answer can arrive
    try:
        inbox.socket.connect(endpoint)
        inbox.socket.send_multipart([b"", start.to_bytes(8, "big")], zmq.NOBLOCK)
        while True:
            deadline = time.monotonic() + _REPLAY_SILENCE_S
            while (frames := inbox.take()) is None:
                if time.monotonic() >= deadline:
                    raise TimeoutError
                await _wait(wake, _REPLAY_SILENCE_S / 8)
            if frames[-2:-1] == [_END_OF_REPLAY]:
                return
            yield frames
    finally:
        inbox.close()
