"""Every path that the router serves. One that ends in a slash is followed by an id."""

import enum
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web

from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers import accounts, adapters, admin, inference
from warmroute.gateway.responses import routes as responses
from warmroute.gateway.responses.websocket import RunTurn, serve_socket
from warmroute.gateway.state import Gateway

Handler = Callable[[Gateway, RequestContext], Awaitable[web.StreamResponse]]
SocketHandler = Callable[[Gateway, RequestContext, RunTurn], Awaitable[web.StreamResponse]]


class Guard(enum.Enum):
    OPEN = enum.auto()
    CLIENT = enum.auto()  # takes a tenant's key, and is logged and counted
    ADMIN = enum.auto()


class Route(NamedTuple):
    guard: Guard
    handlers: dict[str, Handler]  # by HTTP method
    upgrades: SocketHandler | None = None  # for a GET that asks for a WebSocket


CLIENT_ROUTES = {
    "/v1/chat/completions": Route(Guard.CLIENT, {"POST": inference.chat_completions}),
    "/v1/completions": Route(Guard.CLIENT, {"POST": inference.text_completions}),
    "/v1/embeddings": Route(Guard.CLIENT, {"POST": inference.embed}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Route(Guard.CLIENT, {"POST": inference.rerank})),
    **dict.fromkeys(("/v1/score", "/score"), Route(Guard.CLIENT, {"POST": inference.score})),
    "/v1/messages": Route(Guard.CLIENT, {"POST": inference.create_message}),
    "/v1/messages/count_tokens": Route(Guard.CLIENT, {"POST": inference.count_message_tokens}),
    "/v1/responses": Route(Guard.CLIENT, {"POST": responses.create_response}, upgrades=serve_socket),
    "/v1/responses/compact": Route(Guard.CLIENT, {"POST": responses.compact}),
    "/v1/responses/input_tokens": Route(Guard.CLIENT, {"POST": responses.count_input_tokens}),
    "/v1/responses/": Route(
        Guard.CLIENT,
        {
            "GET": responses.get_response,
            "DELETE": responses.delete_response,
            "POST": responses.cancel_response,
        },
    ),
    "/v1/models": Route(Guard.CLIENT, {"GET": inference.list_models}),
    "/v1/models/": Route(Guard.CLIENT, {"GET": inference.get_model}),
    "/tokenize": Route(Guard.CLIENT, {"POST": inference.tokenize_prompt}),
    "/detokenize": Route(Guard.CLIENT, {"POST": inference.detokenize_ids}),
}

OPERATOR_ROUTES = {
    "": Route(Guard.OPEN, {"GET": admin.home}),
    "/health": Route(Guard.OPEN, {"GET": admin.health}),
    "/ready": Route(Guard.OPEN, {"GET": admin.ready}),
    "/metrics": Route(Guard.OPEN, {"GET": admin.metrics}),
    "/status": Route(Guard.OPEN, {"GET": admin.status_page}),
    "/status/": Route(Guard.OPEN, {"GET": admin.status_page}),
    "/admin/status": Route(Guard.ADMIN, {"GET": admin.status}),
    "/admin/requests/": Route(Guard.ADMIN, {"GET": admin.explain_request}),
    "/admin/tenants": Route(Guard.ADMIN, {"GET": accounts.list_tenants}),
    "/admin/tenants/": Route(
        Guard.ADMIN,
        {"GET": accounts.get_tenant, "PUT": accounts.put_tenant, "DELETE": accounts.delete_tenant},
    ),
    "/admin/keys": Route(Guard.ADMIN, {"GET": accounts.list_keys, "POST": accounts.create_key}),
    "/admin/keys/": Route(Guard.ADMIN, {"PATCH": accounts.expire_key, "DELETE": accounts.revoke_key}),
    "/admin/usage": Route(Guard.ADMIN, {"GET": accounts.usage}),
    "/admin/audit": Route(Guard.ADMIN, {"GET": accounts.audit}),
    "/v1/usage": Route(Guard.CLIENT, {"GET": accounts.own_usage}),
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
