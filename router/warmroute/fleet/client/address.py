"""Where a worker and its event sockets are, as the operator or the worker wrote it."""

import base64
import re
from urllib.parse import unquote, urlsplit

import msgspec

from warmroute.errors import SetupError
from warmroute.loopback import is_loopback

_DNS_PREFIX = "dns+"
_KUBERNETES_PREFIX = "k8s+"
_CREDENTIALS = re.compile(r"(?<=//).*@|^[^/]*@")
_TCP_ENDPOINT = re.compile(r"tcp://(?P<host>[^\s/]+):(?P<port>\d{1,5})")
_WILDCARD_HOSTS = frozenset({"*", "0.0.0.0", "::", "[::]"})


class Address(msgspec.Struct, frozen=True, kw_only=True):
    url: str  # as given, less any credentials: safe to show
    host: str
    port: int
    tls: bool
    server_name: str  # the name on its certificate, also when `host` is one address of that name
    path_prefix: str
    basic_authorization: str | None = None
    by_dns: bool = False
    by_kubernetes: bool = False

    def __repr__(self) -> str:
        return f"Address({self.url!r})"

    @property
    def base_url(self) -> str:
        """One spelling for all the ways to write this address."""
        prefix = _DNS_PREFIX if self.by_dns else _KUBERNETES_PREFIX if self.by_kubernetes else ""
        scheme = prefix + ("https" if self.tls else "http")
        return f"{scheme}://{_bracketed(self.host)}:{self.port}{self.path_prefix}"

    @property
    def host_header(self) -> str:
        return f"{_bracketed(self.server_name)}:{self.port}"

    def at(self, ip: str) -> "Address":
        """The worker at one address of this name."""
        resolved = msgspec.structs.replace(self, host=ip, by_dns=False, by_kubernetes=False)
        return msgspec.structs.replace(resolved, url=resolved.base_url)

    def authorization(self, api_key: str | None) -> str | None:
        return self.basic_authorization or (f"Bearer {api_key}" if api_key else None)


class EventSource(msgspec.Struct, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""

    def seen_from(self, worker: Address, port_offset: int = 0) -> "EventSource":
        """The endpoints as we must dial them: a wildcard host becomes the worker's own."""
        replay = self.replay_endpoint and _reachable(self.replay_endpoint, worker.host, port_offset)
        return EventSource(_reachable(self.endpoint, worker.host, port_offset), replay or None, self.topic)


def parse_address(given: str) -> Address:
    shown = _CREDENTIALS.sub("", given.strip())
    problem = (
        f"worker: {shown!r} is not a URL like http://HOST:PORT, dns+http://NAME:PORT "
        "or k8s+http://SERVICE.NAMESPACE:PORT"
    )
    prefix = next((each for each in (_DNS_PREFIX, _KUBERNETES_PREFIX) if shown.startswith(each)), "")
    try:
        parts = urlsplit(given.strip().removeprefix(prefix))
        port = parts.port
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise SetupError(problem) from None
    is_plain = shown.isascii() and shown.isprintable() and " " not in shown
    if parts.scheme not in ("http", "https") or not host or port == 0 or not is_plain:
        raise SetupError(problem)
    if parts.query or parts.fragment or "@" in parts.path:
        raise SetupError(problem)
    credentials = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
    return Address(
        url=shown,
        host=host,
        port=port or (443 if parts.scheme == "https" else 80),
        tls=parts.scheme == "https",
        server_name=host,
        # People paste the base URL that they give to an SDK.
        path_prefix=parts.path.rstrip("/").removesuffix("/v1"),
        basic_authorization=f"Basic {base64.b64encode(credentials).decode()}" if parts.username else None,
        by_dns=prefix == _DNS_PREFIX,
        by_kubernetes=prefix == _KUBERNETES_PREFIX,
    )


def parse_event_source(given: str) -> EventSource:
    """Reads ENDPOINT[,REPLAY_ENDPOINT]."""
    endpoints = [endpoint.strip() for endpoint in given.split(",")]
    if len(endpoints) > 2 or not all(map(_is_endpoint, endpoints)):
        raise SetupError(
            f"kv_events: {given!r} is not ENDPOINT[,REPLAY_ENDPOINT], each tcp://HOST:PORT or ipc://PATH"
        )
    return EventSource(*endpoints)


def reachable_source(told: EventSource, worker: Address) -> EventSource | None:
    """Those of the sockets that a worker lists which we can reach. None if not the main one."""

    def is_usable(endpoint: str | None) -> bool:
        # Another machine's loopback is out of reach, and that port on ours could be some other worker's.
        tcp = _TCP_ENDPOINT.fullmatch(endpoint or "")
        return _is_endpoint(endpoint or "") and not (tcp and host_for_peers(tcp["host"], worker) is None)

    if not is_usable(told.endpoint):
        return None
    replay = told.replay_endpoint if is_usable(told.replay_endpoint) else None
    return EventSource(told.endpoint, replay, told.topic).seen_from(worker)


def tcp_endpoint(host: str, port: int) -> str:
    return f"tcp://{_bracketed(host.strip('[]'))}:{port}"


def host_for_peers(told: str | None, worker: Address) -> str | None:
    """The host at which peers reach a worker that says it listens on `told`. None if they cannot."""
    if not told or told in _WILDCARD_HOSTS:
        return worker.host
    return None if is_loopback(told) and not is_loopback(worker.host) else told


def _is_endpoint(text: str) -> bool:
    if match := _TCP_ENDPOINT.fullmatch(text):
        return 0 < int(match["port"]) < 65536
    return text.startswith("ipc://") and text != "ipc://" and text.isprintable()


def _reachable(endpoint: str, worker_host: str, port_offset: int) -> str:
    match = _TCP_ENDPOINT.fullmatch(endpoint)
    if match is None:
        return endpoint
    host = match["host"]
    if host in _WILDCARD_HOSTS:
        host = _bracketed(worker_host)
    return f"tcp://{host}:{int(match['port']) + port_offset}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
