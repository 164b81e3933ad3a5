"""Whether a host, as an operator, a client or a worker wrote it, is this machine alone."""

import ipaddress
from functools import lru_cache
from urllib.parse import urlsplit


@lru_cache(256)  # parsing is slow, and every request and round of probes asks
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_name(host_header: str) -> str:
    """The name or address in HOST:PORT. It is empty if there is none."""
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""
