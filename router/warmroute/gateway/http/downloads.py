"""Downloads from URLs that clients give. Each address is checked just as it is connected to."""

import asyncio
import base64
import contextlib
import ipaddress
import re
import socket
from collections import Counter
from collections.abc import Callable, Sequence

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from warmroute.errors import RequestError

_TIMEOUT_S = 30.0  # for all of a request's URLs
_MOST_CONNECTIONS = 8
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+", re.ASCII)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# One message for both causes, or a client could find out which private names exist.
_UNREACHABLE = "its host is private or cannot be reached"


class _Guard(aiohttp.ThreadedResolver):
    """Lets one request reach public addresses, and the names and networks that the operator has allowed."""

    def __init__(self, allowed: Sequence[str]) -> None:
        super().__init__()
        self._names = {name.lower() for name in allowed}
        self._networks = []
        for each in allowed:
            with contextlib.suppress(ValueError):
                self._networks.append(ipaddress.ip_network(each, strict=False))

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        if host in self._names:
            self._networks += [ipaddress.ip_network(each["host"].partition("%")[0]) for each in found]
        return found

    def permits(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:  # such as 2130706433, which the system would read as 127.0.0.1
            return False
        if isinstance(address, ipaddress.IPv6Address):
            translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or translated or address
        is_special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
        return (address.is_global and not is_special) or any(address in each for each in self._networks)

    def new_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = address_info
        if not self.permits(address[0]):
            raise PermissionError
        return socket.socket(family, kind, protocol)


async def download_all(
    urls: Sequence[str], allowed: Sequence[str], hold: Callable[[int], None]
) -> dict[str, str]:
    """Each URL's content as a data URL. `hold` is told of the bytes that these take, and may refuse them."""

    async def download(url: str, use_count: int) -> str:
        try:
            async with session.get(_web_url(url), raise_for_status=True) as response:
                content = bytearray()
                async for piece in response.content.iter_any():
                    hold(len(piece) * 4 // 3 * use_count)
                    content += piece
        except aiohttp.ClientResponseError as error:
            raise _refusal(url, f"its server answers with HTTP {error.status}") from None
        except TimeoutError:
            raise _refusal(url, f"it takes more than {_TIMEOUT_S:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError):
            raise _refusal(url, _UNREACHABLE) from None
        is_named = _MEDIA_TYPE.fullmatch(response.content_type)
        media_type = response.content_type if is_named else "application/octet-stream"
        return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

    guard = _Guard(allowed)
    connector = aiohttp.TCPConnector(resolver=guard, socket_factory=guard.new_socket, limit=_MOST_CONNECTIONS)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(_TIMEOUT_S)
    ) as session:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {url: group.create_task(download(url, count)) for url, count in Counter(urls).items()}
        except* RequestError as refusals:
            raise refusals.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


async def refuse_private(urls: Sequence[str], allowed: Sequence[str]) -> None:
    """Refuses URLs with a private host, before an upstream is given them.

    A name that we cannot resolve passes, as do gs:// and s3://, since the upstream may know them.
    """
    guard = _Guard(allowed)
    web_urls = [url for url in urls if not url.startswith(("gs://", "s3://"))]
    end_s = asyncio.get_running_loop().time() + _TIMEOUT_S
    for host, url in {_web_url(url).raw_host or "": url for url in web_urls}.items():
        try:
            async with asyncio.timeout_at(end_s):
                found = await guard.resolve(host)
        except TimeoutError:
            raise _refusal(url, _UNREACHABLE) from None
        except (OSError, UnicodeError):
            continue
        if not all(guard.permits(each["host"]) for each in found):
            raise _refusal(url, _UNREACHABLE)


def _web_url(url: str) -> URL:
    # Parsers disagree on where a host ends if a backslash or a space is near.
    if re.match(r"https?://[^/?#\\\s]+([/?#]|\Z)", url, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            # A URL that needs no quoting is sent exactly as given, since a change would break its signature.
            return URL(url, encoded=url.isascii() and url.isprintable() and " " not in url)
    raise _refusal(url, "it is not an http, https or data URL")


def _refusal(url: str, cause: str) -> RequestError:
    return RequestError(f"The media URL {url[:200]!a} cannot be used: {cause}.")
