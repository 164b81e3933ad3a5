"""Storing a finished response, and finding the responses and items that a request refers to."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import msgspec

from warmroute.api.openai import responses_history as history
from warmroute.api.openai.responses import ResponseCall
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster.response_store import too_big_to_store
from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

_Found = TypeVar("_Found")


async def among_own(
    ctx: RequestContext, look_up: Callable[[str, str], Awaitable[_Found]], response_id: str
) -> _Found | None:
    """Calls a method of the store for each owner whose responses the caller may read, until one finds it."""
    for owner in ctx.tenant.owners:
        if found := await look_up(owner, response_id):
            return found
    return None


def parse_if_storable(
    gateway: Gateway, ctx: RequestContext, parse: Callable[[], ResponseCall]
) -> ResponseCall:
    """Refuses a conversation that is too big to store before its reply is paid for. A database takes any."""
    parsed, room_bytes = parse(), gateway.settings.server.response_store_mib << 20
    may_be_too_big = parsed.store and not gateway.accounts and ctx.body_bytes > room_bytes
    if may_be_too_big and parsed.outlasting is None:  # a compaction stores only what outlasts it
        size_bytes = history.size_bytes(parsed.earlier) + len(msgspec.json.encode(parsed.items))
        if size_bytes > room_bytes:
            raise too_big_to_store()
    return parsed


async def store_reply(gateway: Gateway, ctx: RequestContext, parsed: ResponseCall) -> None:
    """Call it before the reply's end is sent, since the client may refer to the response at once."""
    if parsed.store:
        record, turns = await gateway.executor.run_if_huge(
            ctx.body_bytes, lambda: (history.new_record(parsed.response()), parsed.turns())
        )
        await gateway.replication.store.put(ctx.tenant.owners[0], parsed.response_id, record, turns)


async def stored_conversation(
    gateway: Gateway, ctx: RequestContext, response_id: str, param: str | None = "previous_response_id"
) -> tuple[bytes, list[StoredTurn]]:
    """A response's record and turns, which then count as part of the request's body."""
    found = await among_own(ctx, gateway.replication.store.get_with_turns, response_id)
    if found is None:
        raise no_such_response(response_id, param)
    record, turns = found
    if not turns:  # a record of format 1 holds them itself
        decoded = await gateway.executor.run_if_huge(len(record), partial(history.decode_record, record))
        turns = [StoredTurn(response_id, bytes(decoded.items))]
    gateway.body_reader.hold(ctx, history.size_bytes(turns))
    return record, turns


async def with_whole_items(
    gateway: Gateway, ctx: RequestContext, body: JsonObject, unstored: Sequence[StoredTurn] = ()
) -> JsonObject:
    """The body, with the item itself wherever its input only names one."""
    named = await gateway.executor.run_if_huge(ctx.body_bytes, partial(history.references, body.get("input")))
    if not named:
        return body
    wanted: defaultdict[str | None, list[str]] = defaultdict(list)
    for item_id in named.values():
        wanted[history.owner_of(item_id)].append(item_id)
    unstored_by_id = {turn.response_id: turn for turn in unstored}
    found: dict[str, JsonObject] = {}
    for response_id, item_ids in wanted.items():
        if response_id is not None:
            items = await _items_of(gateway, ctx, response_id, item_ids, unstored_by_id.get(response_id))
            # An item that is named twice counts twice, since it is rendered twice.
            gateway.body_reader.hold(ctx, sum(items[name][1] for name in item_ids if name in items))
            found.update((name, items[name][0]) for name in item_ids if name in items)
    whole = await gateway.executor.run_if_huge(
        ctx.body_bytes, partial(history.resolved, body["input"], found)
    )
    return {**body, "input": whole}


def no_such_response(response_id: str, param: str | None) -> RequestError:
    message = f"Response with id {response_id[:200]!r} not found: it was not stored, or has expired."
    return RequestError(message, Fault.NOT_FOUND, param=param)


async def _items_of(
    gateway: Gateway, ctx: RequestContext, response_id: str, item_ids: list[str], turn: StoredTurn | None
) -> dict[str, tuple[JsonObject, int]]:
    """A response's items with their sizes, by id. For output items, its record is enough."""
    await asyncio.sleep(0)  # let others run: a body may name many responses, and the local store never waits
    store = gateway.replication.store
    if turn is None and any(map(history.is_input_id, item_ids)):
        stored = await among_own(ctx, store.get_with_turns, response_id)
        turn = stored[1][-1] if stored and stored[1] else None
    if turn is not None:
        size_bytes, read = len(turn.items), partial(history.named_items, turn)
    elif record := await among_own(ctx, store.get, response_id):
        size_bytes, read = len(record), partial(history.output_of, record)
    else:
        return {}
    return await gateway.executor.run_if_huge(
        size_bytes, lambda: {item["id"]: (item, len(msgspec.json.encode(item))) for item in read()}
    )
