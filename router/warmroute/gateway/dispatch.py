"""From an HTTP request to its route, and from whatever happens there to a reply and a record."""

import asyncio

from aiohttp import web

from warmroute.api.errors import anthropic_error, openai_error, responses_error
from warmroute.errors import Fault, RequestError
from warmroute.gateway.handlers.client_routes import CLIENT_ROUTES
from warmroute.gateway.handlers.operator_routes import OPERATOR_ROUTES
from warmroute.gateway.handlers.route import Guard, Handler, Route
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.request_log import RequestLog
from warmroute.gateway.state import Gateway

_HUNG_UP_STATUS = 499  # nginx's, for logs and metrics only
_ROUTES = CLIENT_ROUTES | OPERATOR_ROUTES
_ID_PREFIXES = tuple(path for path in _ROUTES if path.endswith("/"))
_UNKNOWN = "unknown"


class Dispatcher:
    def __init__(self, gateway: Gateway, journal: RequestLog) -> None:
        self._gateway = gateway
        self._journal = journal

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        gateway = self._gateway
        pattern, path_id = _match(http.path.rstrip("/"))
        route = _ROUTES.get(pattern)
        visit = RequestContext(http, pattern, path_id)
        is_recorded = route is None or route.guard is Guard.CLIENT
        if is_recorded:
            self._journal.begin(visit)
        gateway.drain.open_count += 1
        try:
            response = await self._respond(route, visit)
            visit.record.status = response.status
            if gateway.drain.has_begun:
                response.force_close()
            return response
        except asyncio.CancelledError:
            visit.record.status, visit.record.outcome = _HUNG_UP_STATUS, "hung_up"
            raise
        finally:
            gateway.drain.open_count -= 1
            gateway.intake.release(visit)
            if is_recorded:
                self._journal.end(visit)

    async def _respond(self, route: Route | None, visit: RequestContext) -> web.StreamResponse:
        try:
            return await self._handler(route, visit)(self._gateway, visit)
        except ConnectionError:
            visit.record.outcome = "hung_up"
            return web.Response(status=_HUNG_UP_STATUS)
        except Exception as exception:
            return _error_response(visit, visit.note_failure(exception))

    def _handler(self, route: Route | None, visit: RequestContext) -> Handler:
        http, access = visit.http, self._gateway.access
        if route is None:
            raise RequestError(f"There is no route {http.path[:200]!a}.", Fault.NOT_FOUND)
        if route.guard is Guard.CLIENT:
            visit.tenant = access.tenant(http.headers)
            visit.record.tenant = visit.tenant.name
        elif route.guard is Guard.ADMIN:
            access.check_admin(http.headers)
        handler = route.handlers.get("GET" if http.method == "HEAD" else http.method)
        if handler is None:
            visit.reply_headers["allow"] = ", ".join(route.handlers)
            raise RequestError(f"This route takes {' or '.join(route.handlers)}.", Fault.WRONG_METHOD)
        return handler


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
    response = web.Response(status=reply.status, body=reply.body, headers=visit.reply_headers | reply.headers)
    if error.fault in (Fault.SLOW_SENDER, Fault.TOO_LARGE):
        response.force_close()
    return response
