"""The proxy for an upstream, from the environment as curl reads it. Workers are always dialled directly."""

import contextlib
import ipaddress
import urllib.request

from warmroute.errors import SetupError
from warmroute.fleet.client.address import Address


def proxy_for(address: Address) -> str | None:
    """Raises SetupError. aiohttp's `trust_env` would also send a password from ~/.netrc."""
    proxies, scheme = urllib.request.getproxies_environment(), "https" if address.tls else "http"
    proxy = proxies.get(scheme)
    if not proxy or any(_covers(entry.strip(), address) for entry in proxies.get("no", "").split(",")):
        return None
    if "://" in proxy and not proxy.startswith(("http://", "https://")):
        raise SetupError(f"{scheme.upper()}_PROXY: only an http:// or https:// proxy can be used")
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, address: Address) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.lower().lstrip("*").strip(".")
    names = f".{address.host}", f".{address.host}:{address.port}"
    return entry == "*" or any(name.endswith(f".{domain}") for name in names)
