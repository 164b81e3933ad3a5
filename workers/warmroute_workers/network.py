"""Addresses on this machine."""

import contextlib
import http.client
import random
import socket
import ssl
import tempfile
from collections.abc import Iterator, Set
from pathlib import Path
from urllib.parse import urlsplit

from warmroute.errors import SetupError

_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path may have about 100 bytes
_PORTS_FOR_SERVERS = range(10000, 30000)  # Linux gives outgoing connections higher ones
_PORT_TRIES = 50


def http_url(host: str, port: int, scheme: str = "http") -> str:
    """Where this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def own_server(url: str, timeout_s: float) -> contextlib.closing[http.client.HTTPConnection]:
    """A connection to a server that we have started: through no proxy, and whatever its certificate names."""
    parts = urlsplit(url)
    if parts.scheme != "https":
        return contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=timeout_s))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return contextlib.closing(http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=context))


def claim_ports(host: str, ports: list[int]) -> list[int]:
    """Checks that the ports are free now, and replaces each 0 by one that is."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        claimed = []
        for port in ports:
            try:
                listener = stack.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                reason = str(error.strerror).partition(" (")[0]
                raise SetupError(f"cannot listen on {host}:{port}: {reason}") from None
            claimed.append(listener.getsockname()[1])
        return claimed


def free_run_of_ports(host: str, count: int, taken: Set[int] = frozenset()) -> list[int]:
    """Consecutive ports that are free now, and likely to stay so while a server starts."""
    for first in random.sample(_PORTS_FOR_SERVERS, _PORT_TRIES):
        ports = list(range(first, first + count))
        try:
            if taken.isdisjoint(ports):
                return claim_ports(host, ports)
        except SetupError as error:
            problem = error
    raise problem


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A folder for sockets that only this user can enter, removed afterwards."""
    parent = tempfile.gettempdir()
    parent = parent if len(parent.encode()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="warmroute-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
