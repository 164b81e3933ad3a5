"""Reading a request's JSON body, through the conversation cache where a dialect has one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from warmroute.api.body import decode_counting
from warmroute.api.dialect import ParsedRequest
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache.dialects import Dialect
from warmroute.gateway.conversation_cache.lookup import CacheLookup
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

_Parsed = TypeVar("_Parsed", bound=ParsedRequest)

_TINY_BYTES = 4096  # decoding this takes less time than handing it to the executor


class Body(NamedTuple):
    """With a `lookup`, `fields` may have one divider in place of the messages that are cached."""

    fields: JsonObject
    lookup: CacheLookup | None = None

    def parse(self, parse: Callable[[JsonObject], _Parsed]) -> _Parsed:
        return self.lookup.parse(parse, self.fields) if self.lookup else parse(self.fields)

    def whole(self) -> JsonObject:
        return self.lookup.whole(self.fields) if self.lookup else self.fields


async def read_json(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return (await read_body(gateway, ctx, None)).fields


async def read_body(gateway: Gateway, ctx: RequestContext, dialect: Dialect | None) -> Body:
    return await decode(gateway, ctx, dialect, await gateway.body_reader.read(ctx))


async def decode(gateway: Gateway, ctx: RequestContext, dialect: Dialect | None, raw: bytes) -> Body:
    """With a dialect, it decodes only what the conversation cache lacks."""
    lookup = gateway.conversations.find(ctx.tenant.owners[0], dialect, raw) if dialect else None
    work_bytes, work = (
        (lookup.work_bytes, lookup.decode) if lookup else (len(raw), partial(decode_counting, raw))
    )
    is_tiny = len(raw) <= _TINY_BYTES
    fields, repairs, value_count = work() if is_tiny else await gateway.executor.run_if_huge(work_bytes, work)
    gateway.body_reader.hold_values(ctx, value_count)
    ctx.body_repairs = ctx.body_repairs or repairs
    ctx.known_bytes = min(len(raw) - lookup.work_bytes, ctx.body_bytes) if lookup else 0
    ctx.may_be_slow = bool(fields.get("chat_template"))
    ctx.note_user(fields)
    return Body(fields, lookup)
