"""What a row of a route table holds."""

import enum
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.state import Gateway

Handler = Callable[[Gateway, RequestContext], Awaitable[web.StreamResponse]]


class Guard(enum.Enum):
    OPEN = enum.auto()
    CLIENT = enum.auto()  # takes a tenant's key, and is logged and counted
    ADMIN = enum.auto()


class Route(NamedTuple):
    guard: Guard
    handlers: dict[str, Handler]  # by HTTP method
