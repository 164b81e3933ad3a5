"""What was mended in a request or left out of it, and the headers that tell the client.

A repair is its kind, such as `broken_arguments`. If something with a name was left out, a colon and that name
follow, as in `unknown_field:system`. A name is the client's text, so only kinds go into metrics and logs.
"""

from collections.abc import Collection
from urllib.parse import quote

HEADERS = _KINDS_HEADER, _NAMES_HEADER = ("x-warmroute-repairs", "x-warmroute-left-out")

# Proxies refuse a reply whose headers pass 4 kB.
_MAX_NAMES = 16
_MAX_NAME_CHARS = 64


def named(kind: str, name: str) -> str:
    return f"{kind}:{quote(name[:_MAX_NAME_CHARS], errors='replace')[:_MAX_NAME_CHARS]}"


def kind_of(repair: str) -> str:
    return repair.partition(":")[0]


def headers_for(repairs: Collection[str]) -> dict[str, str]:
    kinds = sorted(set(map(kind_of, repairs)))
    names = sorted({repair.partition(":")[2] for repair in repairs} - {""})
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = ["..."]
    listed = {_KINDS_HEADER: kinds, _NAMES_HEADER: names}
    return {header: ", ".join(words) for header, words in listed.items() if words}
