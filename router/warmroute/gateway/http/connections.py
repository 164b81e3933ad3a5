"""Accepting clients' connections: a crowd at once, and no more than the process can hold."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from itertools import chain

from aiohttp import web

from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.http.allowance import Allowance, with_reserve

_log = logging.getLogger(__name__)

# Longer than the usual load balancers keep an idle connection, so that they are the ones to close it.
_IDLE_CONNECTION_S = 620.0
_BACKLOG = 4096
# The event loop's own server accepts one connection per pass, so a health probe could wait for seconds.
_MOST_ACCEPTED_AT_ONCE = 256
_GRACE_S = 0.25  # a connection is not closed for room until it has been quiet this long
_PAUSE_S = 0.05
_WARNING_INTERVAL_S = 60.0
_SPARE_CONNECTIONS = 4  # for probes, and for telling clients of the overload


class Connections:
    """At the limit, a new connection replaces one that has no request open."""

    def __init__(self, max_connections: Callable[[], int]) -> None:
        self.closed_for_room = 0
        self._max_connections = max_connections
        self._descriptor_count = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._requests = Allowance()
        self._tenants: dict[web.RequestHandler, str] = {}  # whose request each one has open
        self._listeners: list[socket.socket] = []
        self._open: set[web.RequestHandler] = set()
        self._opening: dict[web.RequestHandler, asyncio.Task[object]] = {}
        # Connections that have sent no request yet, and those between requests: since when, oldest first.
        self._silent: dict[web.RequestHandler, float] = {}
        self._idle: dict[web.RequestHandler, float] = {}
        self._batch_size = 1
        self._warned_s = -_WARNING_INTERVAL_S

    @property
    def count(self) -> int:
        return len(self._open)

    @property
    def limit(self) -> int:
        """How many requests may be open. Each takes a second descriptor for its worker, and the rest of the
        router needs some.
        """
        spare = max(32, self._descriptor_count // 5)
        return max(1, min(self._max_connections(), (self._descriptor_count - spare) // 2))

    def listen(
        self,
        listeners: list[socket.socket],
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._server, self._tls, self._listeners = _Server(handler, self._forget), tls, listeners
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(_BACKLOG)
            self._watch(listener)
            host, port = listener.getsockname()[:2]
            scheme = "https" if tls else "http"
            _log.info("listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)

    def stop_listening(self) -> None:
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()

    async def close(self) -> None:
        self.stop_listening()
        for task in self._opening.values():
            task.cancel()
        self._server.pre_shutdown()
        await self._server.shutdown(1.0)

    def note_request(self, connection: web.RequestHandler) -> None:
        self._silent.pop(connection, None)
        self._idle.pop(connection, None)

    def admit_request(self, ctx: RequestContext) -> None:
        """Counts a client's request until `note_reply`, and refuses one too many."""
        tenant = self._tenants[ctx.http.protocol] = ctx.tenant.name
        self._requests.add(tenant, 1)
        if self._requests.is_exceeded(tenant, self.limit):
            ctx.reply_headers["connection"] = "close"
            message = f"The router is at its limit of {self.limit} connections with an open request."
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=2)

    def note_reply(self, connection: web.RequestHandler) -> None:
        if connection in self._tenants:
            self._requests.add(self._tenants.pop(connection), -1)
        if connection in self._open:
            self._idle[connection] = time.monotonic()

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        place_count = with_reserve(self.limit) + _SPARE_CONNECTIONS
        # The batch grows only while connections keep waiting, so that a few still spread over all processes.
        batch_size, self._batch_size = self._batch_size, 1
        for accepted_count in range(batch_size):
            if self.count >= place_count:
                if accepted_count:
                    # We cannot tell whether another connection waits. If one does, the loop calls again.
                    return
                if not self._make_room():
                    self._pause(listener, f"all {place_count} places for connections are taken")
                    return
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._make_room()
                self._pause(listener, str(error))
                return
            self._add(client)
        self._batch_size = min(2 * batch_size, _MOST_ACCEPTED_AT_ONCE)

    def _add(self, client: socket.socket) -> None:
        loop, connection = asyncio.get_running_loop(), self._server()
        self._open.add(connection)
        self._silent[connection] = time.monotonic()

        def opened(task: asyncio.Task[object]) -> None:
            del self._opening[connection]
            if task.cancelled() or task.exception():  # as when a TLS handshake fails
                self._forget(connection)
                with contextlib.suppress(OSError):
                    client.close()

        opening = loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
        self._opening[connection] = loop.create_task(opening)
        self._opening[connection].add_done_callback(opened)

    def _make_room(self) -> bool:
        """Closes one connection without an open request, and returns whether there was one.

        The newest that has sent nothing goes first, so a flood of connections closes its own and spares older
        ones.
        """
        before_s = time.monotonic() - _GRACE_S
        silent = (each for each, since_s in reversed(self._silent.items()) if since_s < before_s)
        idle = (each for each, since_s in self._idle.items() if since_s < before_s and _has_sent_all(each))
        connection = next(chain(silent, idle) if len(self._idle) > len(self._silent) else silent, None)
        if connection is None:
            return False
        self._forget(connection)
        self.closed_for_room += 1
        if connection.transport:
            connection.transport.abort()
        elif connection in self._opening:
            self._opening[connection].cancel()
        return True

    def _pause(self, listener: socket.socket, cause: str) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener.fileno())
        loop.call_later(_PAUSE_S, self._watch, listener)
        if time.monotonic() > self._warned_s + _WARNING_INTERVAL_S:
            self._warned_s = time.monotonic()
            _log.warning("the router is overloaded, and new connections wait: %s", cause)

    def _forget(self, connection: web.RequestHandler) -> None:
        self._open.discard(connection)
        self.note_request(connection)


class _Server(web.Server):
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        on_lost: Callable[[web.RequestHandler], None],
    ) -> None:
        super().__init__(
            handler,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=_IDLE_CONNECTION_S,
            auto_decompress=False,  # BodyReader does it, and refuses in the route's dialect
        )
        self._on_lost = on_lost

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._on_lost(handler)


def _has_sent_all(connection: web.RequestHandler) -> bool:
    return connection.transport is None or not connection.transport.get_write_buffer_size()
