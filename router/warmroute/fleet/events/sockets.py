"""Our ends of vLLM's two event sockets: the live stream and its replay buffer."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import cast

import zmq
from zmq.utils.monitor import parse_monitor_message

_QUEUED_BATCHES = 100_000  # as many as vLLM itself holds back
_MAX_FRAME_BYTES = 64 << 20
_READABLE = int(zmq.POLLIN)  # arithmetic on the enum is slow
_END_OF_REPLAY = b"\xff" * 8
_REPLAY_SILENCE_S = 2.0  # an idle engine answers in 0.1 s
_BIND_TRIAL_S = 2.0  # a publisher that connects tries every 0.1 s


class _Inbox:
    """A socket read without blocking. pyzmq's asyncio sockets cost several times more for each message."""

    def __init__(self, socket: zmq.Socket[bytes], on_signal: Callable[[], None]) -> None:
        self.socket = socket
        self._on_signal = on_signal
        self._is_readable = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._signalled)

    def take(self) -> list[bytes] | None:
        """The next message. Only after None is it safe to wait, since ZMQ signals changes, not states."""
        if not self._has_message():
            return None
        self._is_readable = False
        frame = self.socket.recv(zmq.NOBLOCK, copy=False)
        frames = [frame.bytes]
        while frame.more:  # recv_multipart asks the socket instead, which costs more than the rest
            frame = self.socket.recv(copy=False)
            frames.append(frame.bytes)
        return frames

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close(linger=0)

    def _has_message(self) -> bool:
        self._is_readable = self._is_readable or bool(cast(int, self.socket.get(zmq.EVENTS)) & _READABLE)
        return self._is_readable

    def _signalled(self) -> None:
        self._is_readable = False
        if self._has_message():  # asking also clears the signal, which would otherwise spin the loop
            self._on_signal()


def _open(kind: int, endpoint: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.rcvhwm, socket.maxmsgsize, socket.linger = _QUEUED_BATCHES, _MAX_FRAME_BYTES, 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 2
    socket.ipv6 = "[" in endpoint
    return socket


class Subscription:
    """The live stream.

    vLLM binds a wildcard endpoint, but connects to one that names a host. So if at first nothing listens
    and the address is ours, we listen for a moment. Later we never do: the port is then free only because
    the worker is restarting, and taking it would stop it from coming back.
    """

    def __init__(self, endpoint: str, topic: str, wake: Callable[[], None]) -> None:
        """`wake` is called when a message has come or the connection has changed."""
        self.connected = False
        self.connection_count = 0
        self._endpoint = endpoint
        self._wake = wake
        self._may_listen = endpoint.startswith("tcp://")
        self._bound_to: str | None = None
        self._live = _Inbox(_open(zmq.SUB, endpoint), wake)
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = _Inbox(self._live.socket.get_monitor_socket(watched), self._read_news)
        self._trial = asyncio.get_running_loop().call_later(_BIND_TRIAL_S, self._end_trial)
        self._live.socket.subscribe(topic)
        try:
            self._live.socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise
        self._read_news()

    def take(self) -> list[bytes] | None:
        return self._live.take()

    def close(self) -> None:
        self._trial.cancel()
        self._live.socket.disable_monitor()
        self._monitor.close()
        self._live.close()

    def _read_news(self) -> None:
        while frames := self._monitor.take():
            event = parse_monitor_message(frames)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected, self._may_listen = True, False
                self.connection_count += 1
            elif event == zmq.EVENT_DISCONNECTED:
                self.connected = False
            elif self._may_listen:
                self._listen()
            self._wake()

    def _listen(self) -> None:
        self._may_listen, socket = False, self._live.socket
        socket.disconnect(self._endpoint)
        try:
            socket.bind(self._endpoint.replace("://localhost:", "://127.0.0.1:"))
            self._bound_to = socket.get_string(zmq.LAST_ENDPOINT)
        except zmq.ZMQError:  # another machine's address, or in use
            socket.connect(self._endpoint)

    def _end_trial(self) -> None:
        self._read_news()
        self._may_listen = False
        if self._bound_to and not self.connection_count:
            self._live.socket.unbind(self._bound_to)
            self._live.socket.connect(self._endpoint)
            self._wake()


async def replay(endpoint: str, start: int) -> AsyncGenerator[list[bytes]]:
    """The buffered batches from sequence `start` on. Raises TimeoutError if the worker falls silent."""
    arrived = asyncio.Event()
    inbox = _Inbox(_open(zmq.DEALER, endpoint), arrived.set)  # a new one, so that no earlier answer can come
    try:
        inbox.socket.connect(endpoint)
        inbox.socket.send_multipart([b"", start.to_bytes(8, "big")], zmq.NOBLOCK)
        while True:
            frames = inbox.take()
            if frames is None:
                arrived.clear()
                async with asyncio.timeout(_REPLAY_SILENCE_S):
                    await arrived.wait()
            elif frames[-2:-1] == [_END_OF_REPLAY]:
                return
            else:
                yield frames
    finally:
        inbox.close()
