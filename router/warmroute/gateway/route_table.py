"""Every path that the router serves. One that ends in a slash is followed by an id."""

import enum
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web

from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, completions, embeddings, scoring
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers import (
    accounts,
    adapters,
    admin,
    counting,
    inference,
    monitoring,
    sessions,
    trainers,
)
from warmroute.gateway.responses import routes as responses
from warmroute.gateway.responses.websocket import ServeTurn, serve_socket
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, WorkerRoute

# Bytes are a JSON body, or the end of the request's stream if it has one. The dispatcher sends them.
Reply = web.Response | bytes | JsonObject | list[JsonObject]
Handler = Callable[[Gateway, RequestContext], Awaitable[Reply]]
SocketHandler = Callable[[Gateway, RequestContext, ServeTurn], Awaitable[web.StreamResponse]]


class Guard(enum.Enum):
    """What the dispatcher checks before it calls a route's handler."""

    OPEN = enum.auto()
    ADMIN = enum.auto()  # the admin key
    CLIENT = enum.auto()  # a tenant's key; such requests are logged
    COUNTING = enum.auto()  # as CLIENT, and the tenant's separate rate for requests that cost nothing
    GENERATING = enum.auto()  # as CLIENT, and the tenant's rates and budget


class Route(NamedTuple):
    guard: Guard
    handlers: dict[str, Handler]  # by HTTP method
    websocket: SocketHandler | None = None  # for a GET that asks for one


def _generating(parse: inference.Parse, dialect: dialects.Dialect | None = None) -> Route:
    return Route(Guard.GENERATING, {"POST": partial(inference.generate, parse, dialect)})


ROUTES = {
    "/v1/chat/completions": _generating(chat.parse, dialects.CHAT),
    "/v1/completions": _generating(completions.parse),
    "/v1/embeddings": _generating(embeddings.parse),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _generating(scoring.parse_rerank)),
    **dict.fromkeys(("/v1/score", "/score"), _generating(scoring.parse_score)),
    "/v1/messages": _generating(messages.parse, dialects.MESSAGES),
    "/v1/messages/count_tokens": Route(Guard.COUNTING, {"POST": counting.count_message_tokens}),
    "/v1/responses": Route(Guard.GENERATING, {"POST": responses.create}, websocket=serve_socket),
    "/v1/responses/compact": Route(Guard.GENERATING, {"POST": responses.compact}),
    "/v1/responses/input_tokens": Route(Guard.COUNTING, {"POST": responses.count_input_tokens}),
    "/v1/responses/": Route(
        Guard.CLIENT, {"GET": responses.get, "DELETE": responses.delete, "POST": responses.cancel}
    ),
    "/v1/models": Route(Guard.CLIENT, {"GET": inference.list_models}),
    "/v1/models/": Route(Guard.CLIENT, {"GET": inference.get_model}),
    "/v1/usage": Route(Guard.COUNTING, {"GET": accounts.own_usage}),
    "/tokenize": Route(Guard.COUNTING, {"POST": counting.tokenize_prompt}),
    "/detokenize": Route(Guard.COUNTING, {"POST": counting.detokenize_ids}),
    **{
        route.value: Route(Guard.GENERATING, {"POST": partial(trainers.generate_ids, route)})
        for route in WorkerRoute
        if route.passes_ids
    },
    "/v1/chat/completions/render": Route(Guard.COUNTING, {"POST": trainers.render_chat}),
    "/tokenizer_info": Route(Guard.COUNTING, {"GET": trainers.tokenizer_info}),
    "/finish_session": Route(Guard.CLIENT, {"POST": trainers.finish_session}),
    "/sessions": Route(Guard.COUNTING, {"POST": sessions.create}),
    "/sessions/": Route(Guard.COUNTING, {"GET": sessions.traces, "DELETE": sessions.delete}),
    "/workers": Route(Guard.ADMIN, {"GET": trainers.list_workers, "POST": trainers.add_worker}),
    "/workers/": Route(Guard.ADMIN, {"DELETE": trainers.remove_worker}),
    "": Route(Guard.OPEN, {"GET": monitoring.home}),
    "/health": Route(Guard.OPEN, {"GET": monitoring.health}),
    "/ready": Route(Guard.OPEN, {"GET": monitoring.ready}),
    "/metrics": Route(Guard.OPEN, {"GET": monitoring.metrics}),
    "/status": Route(Guard.OPEN, {"GET": monitoring.status_page}),
    "/status/": Route(Guard.OPEN, {"GET": monitoring.status_page}),
    "/admin/status": Route(Guard.ADMIN, {"GET": monitoring.status}),
    "/admin/requests": Route(Guard.ADMIN, {"GET": monitoring.list_requests}),
    "/admin/requests/": Route(Guard.ADMIN, {"GET": monitoring.explain_request}),
    "/admin/tenants": Route(Guard.ADMIN, {"GET": accounts.list_tenants, "POST": accounts.create_tenant}),
    "/admin/tenants/": Route(
        Guard.ADMIN,
        {
            "GET": accounts.get_tenant,
            "PUT": accounts.put_tenant,
            "PATCH": accounts.patch_tenant,
            "DELETE": accounts.delete_tenant,
        },
    ),
    "/admin/keys": Route(Guard.ADMIN, {"GET": accounts.list_keys, "POST": accounts.create_key}),
    "/admin/keys/import": Route(Guard.ADMIN, {"POST": accounts.import_keys}),
    "/admin/keys/": Route(Guard.ADMIN, {"PATCH": accounts.change_key, "DELETE": accounts.revoke_key}),
    "/admin/usage": Route(Guard.ADMIN, {"GET": accounts.usage}),
    "/admin/audit": Route(Guard.ADMIN, {"GET": accounts.audit}),
    "/admin/adapters": Route(
        Guard.ADMIN,
        {"GET": adapters.list_adapters, "POST": adapters.register_adapter, "DELETE": adapters.delete_adapter},
    ),
    "/admin/reload": Route(Guard.ADMIN, {"POST": admin.reload}),
    "/admin/workers": Route(
        Guard.ADMIN,
        {
            "GET": admin.list_workers,
            "POST": partial(admin.change_worker, "add"),
            "DELETE": partial(admin.change_worker, "remove"),
        },
    ),
    "/admin/workers/drain": Route(Guard.ADMIN, {"POST": partial(admin.change_worker, "drain")}),
    "/admin/workers/undrain": Route(Guard.ADMIN, {"POST": partial(admin.change_worker, "undrain")}),
}
_ID_PREFIXES = tuple(path for path in ROUTES if path.endswith("/"))
_OPENAI_PATHS = ("/chat/completions", "/completions", "/embeddings", "/responses", "/models")
_CLIENT_PATHS = ("/v1/", "/tokenize", "/detokenize", *_OPENAI_PATHS)
_IN_SESSION = re.compile(f"/sessions/([^/]+)((?:{'|'.join(_CLIENT_PATHS)}).*)")


def split_path(path: str) -> tuple[str, str]:
    """The id of the session that a client's base URL names, if any, and the path as ROUTES has it.

    OpenAI's routes also work without /v1, for clients whose base URL lacks it.
    """
    session_id = ""
    if path.startswith("/sessions/") and (found := _IN_SESSION.fullmatch(path)):
        session_id, path = found.groups()
    return session_id, f"/v1{path}" if path.startswith(_OPENAI_PATHS) else path


def match(path: str) -> tuple[Route | None, str, str]:
    """A path's route, its name in logs and metrics, and the id at its end."""
    if path in ROUTES:
        return ROUTES[path], path, ""
    for prefix in _ID_PREFIXES:
        if path.startswith(prefix):
            return ROUTES[prefix], prefix, path.removeprefix(prefix)
    return None, "unknown", ""
