"""The routes with which a trainer opens, reads and deletes sessions."""

import uuid
from typing import Annotated

from msgspec import Meta, Struct, json

from warmroute.api.openai import chat
from warmroute.api.options import Sampling
from warmroute.api.shapes import field_names, invalid, read, within
from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.executor import UNBOUNDED_BYTES
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.sessions.store import Session
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject, Request

_OVERRIDABLE = field_names(Sampling) | {
    *("model", "max_tokens", "max_completion_tokens", "cache_salt", "priority"),
    *("chat_template_kwargs", "reasoning_effort"),
}
_LARGEST_BODY_BYTES = 1 << 20
_KEPT_BYTES_PER_BYTE = 16  # what JSON can grow to as Python objects


class _Opening(Struct):
    session_id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@=+~-]{0,199}\Z")] | None = None
    sampling_params: JsonObject | None = None
    keep_sampled_ids: bool = True


async def create(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    if gateway.processes.count > 1:
        raise RequestError("A session lives in one process, so it needs a router without --processes.")
    asked = read(await read_json(gateway, ctx) if ctx.http.can_read_body else {}, _Opening)
    if ctx.body_bytes > _LARGEST_BODY_BYTES:
        raise RequestError("The body that opens a session may have at most 1 MiB.", Fault.TOO_LARGE)
    session = Session(
        owner=ctx.tenant.owners[0],
        id=asked.session_id or uuid.uuid4().hex,
        overrides=_overrides(asked.sampling_params or {}),
        keeps_sampled_ids=asked.keep_sampled_ids,
        size_bytes=_KEPT_BYTES_PER_BYTE * ctx.body_bytes,
    )
    gateway.sessions.open(session)
    return {"session_id": session.id}


async def traces(gateway: Gateway, ctx: RequestContext) -> bytes:
    session = _session_at(gateway, ctx, "traces")
    if unknown := sorted(ctx.http.query.keys() - {"delta"}):
        raise invalid(unknown[0][:80], "This route takes only `delta`.")
    if (delta := ctx.http.query.get("delta", "false").lower()) not in ("true", "false"):
        raise invalid("delta", "Expected `true` or `false`.")
    recorded = list(session.traces)

    def encode() -> bytes:
        # One at a time, since a list of ids takes six times the memory of its JSON.
        records = (each.as_record(session.id, as_delta=delta == "true") for each in recorded)
        return b"[%b]" % b",".join(map(json.encode, records))

    return await gateway.executor.run(min(session.size_bytes * len(recorded), UNBOUNDED_BYTES), encode)


async def delete(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    session = _session_at(gateway, ctx, "")
    gateway.sessions.close(session)
    return {"deleted": len(session.traces)}


def _session_at(gateway: Gateway, ctx: RequestContext, action: str) -> Session:
    session_id, _, rest = ctx.path_id.partition("/")
    if rest != action:
        raise ctx.no_such_route()
    return gateway.sessions.get(ctx.tenant.owners[0], session_id)


def _overrides(sampling_params: JsonObject) -> Request:
    if unknown := sorted(sampling_params.keys() - _OVERRIDABLE):
        raise invalid(f"sampling_params.{unknown[0][:80]}", "A session cannot set this field.")
    try:
        return chat.parse(sampling_params | {"messages": [{"role": "user", "content": ""}]}).request
    except RequestError as error:
        raise within("sampling_params", error) from None
