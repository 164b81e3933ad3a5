"""The router's sockets. They are bound before a model loads, so that a taken port is reported at once."""

import errno
import socket
from typing import Any

from warmroute.errors import SetupError

# "localhost" resolves to ::1 even where IPv6 is off. An address that fails with one of these is skipped.
_FAMILY_IS_OFF = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def bind_listeners(host: str, port: int) -> list[socket.socket]:
    """One socket for each address of `host`, all on one port, and not yet listening."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        return _bind_all({address: family for family, _, _, _, address in found}, port)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot listen on {host} port {port}: {cause}") from None


def _bind_all(families: dict[tuple[Any, ...], socket.AddressFamily], port: int) -> list[socket.socket]:
    listeners, failures = [], []
    for address, family in families.items():
        try:
            listeners.append(_bind(family, (address[0], port, *address[2:]), alone=len(families) == 1))
            port = listeners[0].getsockname()[1]
        except OSError as error:
            if error.errno not in _FAMILY_IS_OFF:
                raise
            failures.append(error)
    if not listeners:
        raise failures[0]
    return listeners


def _bind(family: socket.AddressFamily, address: tuple[Any, ...], *, alone: bool) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not alone)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener
