"""Which web pages may call the client routes."""

import ipaddress
import re

from aiohttp import web

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.loopback import host_name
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


def check_page(http: web.BaseRequest, settings: ServerSettings, *, has_key: bool) -> None:
    """Refuses a request from a web page whose origin is not allowed.

    A browser sends simple requests and WebSocket handshakes for any page, with no preflight. A page whose DNS
    name was pointed at the router (DNS rebinding) even counts as same-origin, and only its Host gives it
    away. Programs may use any Host, so the Host is checked only for browsers.
    """
    headers = http.headers
    origin, host = headers.get("Origin"), headers.get("Host", "localhost")
    if origin is None:
        if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise RequestError("Another web page made this request.", Fault.FORBIDDEN)
        # A page's GET to its own origin has no Origin. Every browser calls itself Gecko, or "like Gecko".
        if "Referer" not in headers and "Gecko" not in headers.get("User-Agent", ""):
            return
    own_origins = f"http://{host}", f"https://{host}"
    if origin in (None, *own_origins) and (has_key or not _is_dns_name(host_name(host))):
        return
    if not any(_is_listed(each, settings) for each in (own_origins if origin is None else [origin])):
        raise _refusal(origin or own_origins[0])


def _is_dns_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


def _is_listed(origin: str, settings: ServerSettings) -> bool:
    if "*" in settings.cors_origin:
        return origin.isascii() and origin.isprintable()
    return origin in map(_as_browsers_write, settings.cors_origin)


def _as_browsers_write(origin: str) -> str:
    origin = origin.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _refusal(origin: str) -> RequestError:
    return RequestError(f"The origin {origin[:200]!a} is not listed in `cors_origin`.", Fault.FORBIDDEN)
