"""Which web pages may call the client routes."""

import re

from aiohttp import web

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.settings import ServerSettings

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d+)?")
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, \t-]+", re.ASCII)
_PREFLIGHT_AGE_S = 600


def check_origins(settings: ServerSettings) -> None:
    for given in settings.cors_origin:
        if given != "*" and not _ORIGIN.fullmatch(_as_browsers_write(given)):
            raise SetupError(f"cors_origin: {given!r} is not * or an origin like https://HOST[:PORT]")


def cors_headers(http: web.BaseRequest, settings: ServerSettings) -> dict[str, str]:
    """The headers for every reply of a client route, if `cors_origin` is set."""
    origin = http.headers.get("Origin")
    if origin is None or not _is_listed(origin, settings):
        return {"vary": "origin"}
    # Keys travel in headers, not in cookies, so credentials are never allowed, and * exposes all headers.
    return {"vary": "origin", "access-control-allow-origin": origin, "access-control-expose-headers": "*"}


def is_preflight(http: web.BaseRequest) -> bool:
    return http.method == "OPTIONS" and "Origin" in http.headers


def preflight_headers(http: web.BaseRequest, settings: ServerSettings, methods: list[str]) -> dict[str, str]:
    if not _is_listed(http.headers["Origin"], settings):
        raise _refusal(http.headers["Origin"])
    headers = {
        "access-control-allow-methods": ", ".join(methods),
        "access-control-max-age": str(_PREFLIGHT_AGE_S),
        "vary": "origin, access-control-request-headers",
    }
    if _HEADER_NAMES.fullmatch(asked := http.headers.get("Access-Control-Request-Headers", "")):
        headers["access-control-allow-headers"] = asked
    return headers


def check_origin(http: web.BaseRequest, settings: ServerSettings) -> None:
    """For a WebSocket's handshake, which browsers send from any page without asking."""
    origin, host = http.headers.get("Origin"), http.headers.get("Host")
    if origin not in (None, f"http://{host}", f"https://{host}") and not _is_listed(origin or "", settings):
        raise _refusal(origin or "")


def _is_listed(origin: str, settings: ServerSettings) -> bool:
    if "*" in settings.cors_origin:
        return origin.isascii() and origin.isprintable()
    return origin in map(_as_browsers_write, settings.cors_origin)


def _as_browsers_write(origin: str) -> str:
    origin = origin.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _refusal(origin: str) -> RequestError:
    return RequestError(f"The origin {origin[:200]!a} is not listed in `cors_origin`.", Fault.FORBIDDEN)
