"""What every request goes through: its route, its key and limits, its handler, its reply and its record."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from warmroute.api.errors import anthropic_error, openai_error, responses_error
from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.executor import current_tenant
from warmroute.gateway.http import cors
from warmroute.gateway.http.connections import Connections
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.request_log import RequestLog
from warmroute.gateway.route_table import Guard, Reply, Route, match, split_path
from warmroute.gateway.state import Gateway
from warmroute.tenants.access import VIEWER

_HUNG_UP_STATUS = 499  # nginx's, for logs and metrics only
_ADMIN_PATHS = ("/admin", "/workers")
_NEVER_CROSS_ORIGIN = (*_ADMIN_PATHS, "/metrics", "/status")


class Dispatcher:
    def __init__(self, gateway: Gateway, request_log: RequestLog, connections: Connections) -> None:
        self._gateway = gateway
        self._request_log = request_log
        self._connections = connections

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        route, pattern, path_id = match(split_path(http.path)[1].rstrip("/"))
        self._connections.note_request(http.protocol)
        try:
            response = await self._answer(route, RequestContext(http, pattern, path_id))
        except ConnectionError:
            response = web.Response(status=_HUNG_UP_STATUS)
        finally:
            self._connections.note_reply(http.protocol)
        if self._gateway.drain.has_begun:
            response.force_close()
        return response

    async def _answer(self, route: Route | None, ctx: RequestContext) -> web.StreamResponse:
        """Serves a request. A preflight or a WebSocket handshake is logged only if it is refused.

        Each turn on a WebSocket is logged as a request of its own.
        """
        http, settings = ctx.http, self._gateway.settings.server
        try:
            if settings.cors_origin and not http.path.startswith(_NEVER_CROSS_ORIGIN):
                ctx.reply_headers |= cors.cors_headers(http, settings)
                if route and cors.is_preflight(http):  # browsers send it without a key
                    headers = cors.preflight_headers(http, settings, list(route.handlers))
                    return web.Response(status=204, headers=ctx.reply_headers | headers)
            if route and route.guard is not Guard.OPEN:
                await self._gateway.access.learn_signing_key(http.headers)
            is_upgrade = http.method == "GET" and http.headers.get("upgrade", "").lower() == "websocket"
            if is_upgrade and route and route.websocket:
                cors.check_page(http, settings, has_key=self._gateway.access.requires_key)
                self._let_client_in(ctx)
                return await route.websocket(self._gateway, ctx, self._serve_turn)
        except ConnectionError:
            raise
        except Exception as exception:
            return await self._serve(ctx, partial(_raise, exception))
        is_logged = route is None or route.guard not in (Guard.OPEN, Guard.ADMIN)
        return await self._serve(ctx, partial(self._handle, route, ctx), is_logged=is_logged)

    def _handle(self, route: Route | None, ctx: RequestContext) -> Awaitable[Reply]:
        """All limits are checked here, before the handler reads the body."""
        http, gateway = ctx.http, self._gateway
        if route is None:
            raise ctx.no_such_route()
        if route.guard is Guard.ADMIN:
            ctx.record.actor = gateway.access.check_admin(http.headers)
            if ctx.record.actor == VIEWER and http.method not in ("GET", "HEAD"):
                raise RequestError(
                    "The viewer key changes nothing. This takes the admin key.", Fault.FORBIDDEN
                )
        elif route.guard is not Guard.OPEN:
            if not gateway.access.requires_key:
                cors.check_page(http, gateway.settings.server, has_key=False)
            self._let_client_in(ctx)
        handler = route.handlers.get("GET" if http.method == "HEAD" else http.method)
        if handler is None and route.websocket and http.method == "GET":
            # On 426 Codex uses HTTP at once. On 405 it would first try again five times.
            ctx.reply_headers["upgrade"] = "websocket"
            message = "A GET here opens a WebSocket, but lacks `Upgrade`. A proxy may have removed it."
            raise RequestError(message, Fault.NO_UPGRADE)
        if handler is None:
            ctx.reply_headers["allow"] = ", ".join(route.handlers)
            raise RequestError(f"This route takes {' or '.join(route.handlers)}.", Fault.WRONG_METHOD)
        if route.guard in (Guard.COUNTING, Guard.GENERATING):
            ctx.bill = gateway.admit(ctx, counting=route.guard is Guard.COUNTING)
        return handler(gateway, ctx)

    def _serve_turn(self, ctx: RequestContext, create: Callable[[], Awaitable[bytes]]) -> Awaitable[object]:
        def handle() -> Awaitable[bytes]:
            ctx.note_tenant(self._gateway.access.tenant(ctx.http.headers))  # the key may have been revoked
            self._join_session(ctx)
            ctx.bill = self._gateway.admit(ctx, counting=False)
            return create()

        return self._serve(ctx, handle)

    def _let_client_in(self, ctx: RequestContext) -> None:
        ctx.note_tenant(self._gateway.access.tenant(ctx.http.headers))
        current_tenant.set(ctx.tenant.name)
        self._connections.admit_request(ctx)
        self._join_session(ctx)

    def _join_session(self, ctx: RequestContext) -> None:
        if session_id := split_path(ctx.http.path)[0]:
            ctx.session = self._gateway.sessions.get(ctx.tenant.owners[0], session_id)

    async def _serve(
        self, ctx: RequestContext, handle: Callable[[], Awaitable[Reply]], *, is_logged: bool = True
    ) -> web.StreamResponse:
        """However the request ends, this gives it an outcome, settles its bill and frees its body."""
        gateway = self._gateway
        if is_logged:
            self._request_log.begin(ctx)
        gateway.drain.open_count += 1
        try:
            reply = await _reply_or_error(ctx, handle)
            ctx.settle_bill()  # first, since a client that has its reply may ask again at once
            if isinstance(reply, web.Response):
                ctx.record.status = reply.status
                return reply
            ctx.record.status = 200
            if ctx.stream:
                return await ctx.stream.end(reply)
            return await send_whole(ctx, reply, gateway.settings.server.client_timeout_s)
        except (asyncio.CancelledError, ConnectionError):
            ctx.record.status, ctx.record.outcome = _HUNG_UP_STATUS, "hung_up"
            ctx.settle_bill()
            raise
        finally:
            gateway.drain.open_count -= 1
            gateway.body_reader.release(ctx)
            if is_logged:
                self._request_log.end(ctx)
            elif ctx.record.route.startswith(_ADMIN_PATHS):
                self._request_log.end_admin(ctx)


async def _reply_or_error(
    ctx: RequestContext, handle: Callable[[], Awaitable[Reply]]
) -> web.Response | bytes:
    try:
        reply = await handle()
        return reply if isinstance(reply, bytes | web.Response) else msgspec.json.encode(reply)
    except ConnectionError:
        raise
    except Exception as exception:
        error = ctx.note_failure(exception)
    if ctx.stream and ctx.stream.is_open:  # the status has been sent, so only the stream can tell of it
        return ctx.stream.encoder.fail(error)
    return _error_response(ctx, error)


def _raise(exception: Exception) -> Awaitable[Reply]:
    raise exception


def _error_response(ctx: RequestContext, error: RequestError) -> web.Response:
    _, path = split_path(ctx.http.path)
    if path.startswith("/v1/responses"):
        reply = responses_error(error, ctx.record.id)
    elif path.startswith("/v1/messages") or (
        "anthropic-version" in ctx.http.headers and "completions" not in path
    ):
        reply = anthropic_error(error, ctx.record.id)
    else:
        reply = openai_error(error, ctx.record.id)
    response = web.Response(status=reply.status, body=reply.body, headers=ctx.reply_headers | reply.headers)
    if error.fault in (Fault.SLOW_SENDER, Fault.TOO_LARGE) or "connection" in ctx.reply_headers:
        response.force_close()
    return response
