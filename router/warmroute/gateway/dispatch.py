"""From an HTTP request to its route, and from whatever happens there to a reply and a record."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from warmroute.api.errors import anthropic_error, openai_error, responses_error
from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import HUNG_UP_STATUS, RequestContext
from warmroute.gateway.executor.work import current_tenant
from warmroute.gateway.http import cors
from warmroute.gateway.http.connections import Connections
from warmroute.gateway.request_log import RequestLog
from warmroute.gateway.route_table import CLIENT_ROUTES, OPERATOR_ROUTES, Guard, Route, SocketHandler
from warmroute.gateway.state import Gateway

_ROUTES = CLIENT_ROUTES | OPERATOR_ROUTES
_ID_PREFIXES = tuple(path for path in _ROUTES if path.endswith("/"))
_UNKNOWN = "unknown"
_NEVER_CROSS_ORIGIN = ("/admin", "/metrics", "/status")


class Dispatcher:
    def __init__(
        self, gateway: Gateway, request_log: RequestLog, connections: Connections | None = None
    ) -> None:
        self._gateway = gateway
        self._request_log = request_log
        self._connections = connections or Connections(lambda: gateway.settings.server.max_connections)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        pattern, path_id = _match(http.path.rstrip("/"))
        ctx = RequestContext(http, pattern, path_id)
        self._connections.note_request(http.protocol)
        try:
            response = await self._answer(_ROUTES.get(pattern), ctx)
        finally:
            self._connections.note_reply(http.protocol)
        if self._gateway.drain.has_begun:
            response.force_close()
        return response

    def _answer(self, route: Route | None, ctx: RequestContext) -> Awaitable[web.StreamResponse]:
        http, settings = ctx.http, self._gateway.settings.server
        if settings.cors_origin and not http.path.startswith(_NEVER_CROSS_ORIGIN):
            ctx.reply_headers |= cors.cors_headers(http, settings)
            if route and cors.is_preflight(http):
                return self._answer_preflight(route, ctx)
        is_upgrade = http.method == "GET" and http.headers.get("upgrade", "").lower() == "websocket"
        if is_upgrade and route and route.upgrades:
            return self._answer_socket(route.upgrades, ctx)
        return self._answer_request(route, ctx)

    async def _answer_request(self, route: Route | None, ctx: RequestContext) -> web.StreamResponse:
        is_recorded = route is None or route.guard is Guard.CLIENT
        self._begin(ctx, is_recorded)
        try:
            response = await self._handle(route, ctx)
            ctx.note_status(response.status)
            return response
        except asyncio.CancelledError:
            ctx.note_hang_up()
            raise
        except ConnectionError:
            ctx.note_hang_up()
            return web.Response(status=HUNG_UP_STATUS)
        except Exception as exception:
            return _error_response(ctx, ctx.note_failure(exception))
        finally:
            self._end(ctx, is_recorded)

    async def _answer_preflight(self, route: Route, ctx: RequestContext) -> web.StreamResponse:
        """Browsers send it without a key."""
        try:
            headers = cors.preflight_headers(ctx.http, self._gateway.settings.server, list(route.handlers))
        except RequestError as error:
            return self._refuse(ctx, error)
        return web.Response(status=204, headers=ctx.reply_headers | headers)

    async def _answer_socket(self, handler: SocketHandler, ctx: RequestContext) -> web.StreamResponse:
        """Its turns are the requests that are logged, and that a drain waits for."""
        try:
            cors.check_origin(ctx.http, self._gateway.settings.server)
            self._let_in(ctx)
            return await handler(self._gateway, ctx, partial(self._run_turn, ctx))
        except ConnectionError:
            return web.Response(status=HUNG_UP_STATUS)
        except Exception as exception:
            return self._refuse(ctx, exception)

    async def _run_turn(
        self, socket: RequestContext, work: Callable[[RequestContext], Awaitable[None]]
    ) -> RequestError | None:
        ctx = RequestContext(socket.http, socket.record.route, "")
        self._begin(ctx, True)
        try:
            ctx.note_tenant(self._gateway.access.tenant(ctx.http.headers))  # the key may be revoked
            await work(ctx)
        except (asyncio.CancelledError, ConnectionError):
            ctx.note_hang_up()
            raise
        except Exception as exception:
            error = ctx.note_failure(exception)
            _error_response(ctx, error)  # for the status that it would have had
            return error
        finally:
            self._end(ctx, True)
        return None

    def _handle(self, route: Route | None, ctx: RequestContext) -> Awaitable[web.StreamResponse]:
        http = ctx.http
        if route is None:
            raise RequestError(f"There is no route {http.path[:200]!a}.", Fault.NOT_FOUND)
        if route.guard is Guard.CLIENT:
            self._let_in(ctx)
        elif route.guard is Guard.ADMIN:
            self._gateway.access.check_admin(http.headers)
        handler = route.handlers.get("GET" if http.method == "HEAD" else http.method)
        if handler is None:
            ctx.reply_headers["allow"] = ", ".join(route.handlers)
            taken = " or ".join(route.handlers) or "a WebSocket"
            raise RequestError(f"This route takes {taken}.", Fault.WRONG_METHOD)
        return handler(self._gateway, ctx)

    def _let_in(self, ctx: RequestContext) -> None:
        tenant = self._gateway.access.tenant(ctx.http.headers)
        ctx.note_tenant(tenant)
        current_tenant.set(tenant.name)
        self._connections.admit_request(ctx)

    def _refuse(self, ctx: RequestContext, exception: Exception) -> web.Response:
        self._begin(ctx, True)
        response = _error_response(ctx, ctx.note_failure(exception))
        self._end(ctx, True)
        return response

    def _begin(self, ctx: RequestContext, is_recorded: bool) -> None:
        if is_recorded:
            self._request_log.begin(ctx)
        self._gateway.drain.open_count += 1

    def _end(self, ctx: RequestContext, is_recorded: bool) -> None:
        self._gateway.drain.open_count -= 1
        self._gateway.body_reader.release(ctx)
        if is_recorded:
            self._request_log.end(ctx)


def _match(path: str) -> tuple[str, str]:
    if path in _ROUTES:
        return path, ""
    for prefix in _ID_PREFIXES:
        if path.startswith(prefix):
            return prefix, path.removeprefix(prefix)
    return _UNKNOWN, ""


def _error_response(ctx: RequestContext, error: RequestError) -> web.Response:
    http = ctx.http
    if http.path.startswith("/v1/responses"):
        reply = responses_error(error, ctx.record.id)
    elif http.path.startswith("/v1/messages") or (
        "anthropic-version" in http.headers and "completions" not in http.path
    ):
        reply = anthropic_error(error, ctx.record.id)
    else:
        reply = openai_error(error, ctx.record.id)
    ctx.note_status(reply.status)
    response = web.Response(status=reply.status, body=reply.body, headers=ctx.reply_headers | reply.headers)
    if error.fault in (Fault.SLOW_SENDER, Fault.TOO_LARGE) or "connection" in ctx.reply_headers:
        response.force_close()
    return response
