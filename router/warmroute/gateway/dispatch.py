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
    def __init__(self, gateway: Gateway, journal: RequestLog, connections: Connections | None = None) -> None:
        self._gateway = gateway
        self._journal = journal
        self._connections = connections or Connections(lambda: gateway.settings.server.max_connections)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        pattern, path_id = _match(http.path.rstrip("/"))
        visit = RequestContext(http, pattern, path_id)
        self._connections.note_request(http.protocol)
        try:
            response = await self._answer(_ROUTES.get(pattern), visit)
        finally:
            self._connections.note_reply(http.protocol)
        if self._gateway.drain.has_begun:
            response.force_close()
        return response

    def _answer(self, route: Route | None, visit: RequestContext) -> Awaitable[web.StreamResponse]:
        http, settings = visit.http, self._gateway.settings.server
        if settings.cors_origin and not http.path.startswith(_NEVER_CROSS_ORIGIN):
            visit.reply_headers |= cors.cors_headers(http, settings)
            if route and cors.is_preflight(http):
                return self._answer_preflight(route, visit)
        is_upgrade = http.method == "GET" and http.headers.get("upgrade", "").lower() == "websocket"
        if is_upgrade and route and route.upgrades:
            return self._answer_socket(route.upgrades, visit)
        return self._answer_request(route, visit)

    async def _answer_request(self, route: Route | None, visit: RequestContext) -> web.StreamResponse:
        is_recorded = route is None or route.guard is Guard.CLIENT
        self._begin(visit, is_recorded)
        try:
            response = await self._handle(route, visit)
            visit.note_status(response.status)
            return response
        except asyncio.CancelledError:
            visit.note_hang_up()
            raise
        except ConnectionError:
            visit.note_hang_up()
            return web.Response(status=HUNG_UP_STATUS)
        except Exception as exception:
            return _error_response(visit, visit.note_failure(exception))
        finally:
            self._end(visit, is_recorded)

    async def _answer_preflight(self, route: Route, visit: RequestContext) -> web.StreamResponse:
        """Browsers send it without a key."""
        try:
            headers = cors.preflight_headers(visit.http, self._gateway.settings.server, list(route.handlers))
        except RequestError as error:
            return self._refuse(visit, error)
        return web.Response(status=204, headers=visit.reply_headers | headers)

    async def _answer_socket(self, handler: SocketHandler, visit: RequestContext) -> web.StreamResponse:
        """Its turns are the requests that are logged, and that a drain waits for."""
        try:
            cors.check_origin(visit.http, self._gateway.settings.server)
            self._let_in(visit)
            return await handler(self._gateway, visit, partial(self._run_turn, visit))
        except ConnectionError:
            return web.Response(status=HUNG_UP_STATUS)
        except Exception as exception:
            return self._refuse(visit, exception)

    async def _run_turn(
        self, socket: RequestContext, work: Callable[[RequestContext], Awaitable[None]]
    ) -> RequestError | None:
        visit = RequestContext(socket.http, socket.record.route, "")
        self._begin(visit, True)
        try:
            visit.note_tenant(self._gateway.access.tenant(visit.http.headers))  # the key may be revoked
            await work(visit)
        except (asyncio.CancelledError, ConnectionError):
            visit.note_hang_up()
            raise
        except Exception as exception:
            error = visit.note_failure(exception)
            _error_response(visit, error)  # for the status that it would have had
            return error
        finally:
            self._end(visit, True)
        return None

    def _handle(self, route: Route | None, visit: RequestContext) -> Awaitable[web.StreamResponse]:
        http = visit.http
        if route is None:
            raise RequestError(f"There is no route {http.path[:200]!a}.", Fault.NOT_FOUND)
        if route.guard is Guard.CLIENT:
            self._let_in(visit)
        elif route.guard is Guard.ADMIN:
            self._gateway.access.check_admin(http.headers)
        handler = route.handlers.get("GET" if http.method == "HEAD" else http.method)
        if handler is None:
            visit.reply_headers["allow"] = ", ".join(route.handlers)
            taken = " or ".join(route.handlers) or "a WebSocket"
            raise RequestError(f"This route takes {taken}.", Fault.WRONG_METHOD)
        return handler(self._gateway, visit)

    def _let_in(self, visit: RequestContext) -> None:
        tenant = self._gateway.access.tenant(visit.http.headers)
        visit.note_tenant(tenant)
        current_tenant.set(tenant.name)
        self._connections.admit_request(visit)

    def _refuse(self, visit: RequestContext, exception: Exception) -> web.Response:
        self._begin(visit, True)
        response = _error_response(visit, visit.note_failure(exception))
        self._end(visit, True)
        return response

    def _begin(self, visit: RequestContext, is_recorded: bool) -> None:
        if is_recorded:
            self._journal.begin(visit)
        self._gateway.drain.open_count += 1

    def _end(self, visit: RequestContext, is_recorded: bool) -> None:
        self._gateway.drain.open_count -= 1
        self._gateway.intake.release(visit)
        if is_recorded:
            self._journal.end(visit)


def _match(path: str) -> tuple[str, str]:
    if path in _ROUTES:
        return path, ""
    for prefix in _ID_PREFIXES:
        if path.startswith(prefix):
            return prefix, path.removeprefix(prefix)
    return _UNKNOWN, ""


def _error_response(visit: RequestContext, error: RequestError) -> web.Response:
    http = visit.http
    if http.path.startswith("/v1/responses"):
        reply = responses_error(error, visit.record.id)
    elif http.path.startswith("/v1/messages") or (
        "anthropic-version" in http.headers and "completions" not in http.path
    ):
        reply = anthropic_error(error, visit.record.id)
    else:
        reply = openai_error(error, visit.record.id)
    visit.note_status(reply.status)
    response = web.Response(status=reply.status, body=reply.body, headers=visit.reply_headers | reply.headers)
    if error.fault in (Fault.SLOW_SENDER, Fault.TOO_LARGE) or "connection" in visit.reply_headers:
        response.force_close()
    return response
