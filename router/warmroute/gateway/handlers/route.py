"""What a row of a route table holds."""

import enum
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from warmroute.errors import RequestError
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.state import Gateway

Handler = Callable[[Gateway, RequestContext], Awaitable[web.StreamResponse]]
# Runs one turn of a WebSocket as a request of its own, and returns the error that ended it.
RunTurn = Callable[[Callable[[RequestContext], Awaitable[None]]], Awaitable[RequestError | None]]
SocketHandler = Callable[[Gateway, RequestContext, RunTurn], Awaitable[web.StreamResponse]]


class Guard(enum.Enum):
    OPEN = enum.auto()
    CLIENT = enum.auto()  # takes a tenant's key, and is logged and counted
    ADMIN = enum.auto()


class Route(NamedTuple):
    guard: Guard
    handlers: dict[str, Handler]  # by HTTP method
    upgrades: SocketHandler | None = None  # for a GET that asks for a WebSocket
