"""One upstream model: its requests' bodies, and what it has been found to refuse."""

import time
from collections.abc import Sequence

import msgspec

from warmroute.fleet.engines.openai.remedies import Remedy, remedied
from warmroute.fleet.engines.openai.request import Style, cache_key, encode, estimated_tokens
from warmroute.request import JsonObject, Request

_MEMORY_S = 3600.0  # after this a refused field is tried again, since providers change
_MAX_REMEDIES = 32  # for one sender
_MAX_REMEDY_CHARS = 300
_MAX_SENDERS = 10_000


class Sender(msgspec.Struct, frozen=True):
    """Whose request it is. What one sender's refusals teach is never applied to another's requests."""

    tenant_name: str
    cache_scope: str | None


class Body(msgspec.Struct):
    request: Request
    sender: Sender
    content: bytes
    fields: JsonObject
    repairs: list[str]
    tool_names: dict[str, str]  # the client's name for each tool that is sent under another
    estimated_tokens: int


class OpenAiEngine:
    def __init__(self, model_name: str, *, prefers_whole: bool = False) -> None:
        # The request field by which the endpoint keeps its users' caches apart. A reply shows which it is.
        self.cache_field: str | None = None
        self._model_name = model_name
        self._prefers_whole = prefers_whole
        self._remedies: dict[Sender, tuple[float, list[Remedy]]] = {}  # with the time at which they expire

    def write(self, request: Request, sender: Sender, trial: Sequence[Remedy] = ()) -> Body:
        """`request.cache_salt` must be the tenant's. `trial` are remedies that have not proved right yet."""
        key = cache_key(request)
        style = Style(self._model_name, key, self.cache_field, self._prefers_whole)
        written = remedied(request, style, [*self._remembered(sender), *trial])
        content, fields = encode(written), written.fields
        tokens = estimated_tokens(fields, content)
        return Body(request, sender, content, fields, written.repairs, written.tool_names, tokens)

    def remember(self, sender: Sender, remedies: Sequence[Remedy]) -> None:
        known = self._remembered(sender)
        new = [each for each in remedies if each.lasts and len(repr(each)) <= _MAX_REMEDY_CHARS]
        kept = [each for each in known if each not in new] + new
        self._remedies.pop(sender, None)
        self._remedies[sender] = time.monotonic() + _MEMORY_S, kept[-_MAX_REMEDIES:]
        if len(self._remedies) > _MAX_SENDERS:
            del self._remedies[next(iter(self._remedies))]

    def forget(self) -> None:
        self._remedies = {}

    def _remembered(self, sender: Sender) -> list[Remedy]:
        expiry_s, remedies = self._remedies.get(sender, (0.0, []))
        return remedies if time.monotonic() < expiry_s else []
