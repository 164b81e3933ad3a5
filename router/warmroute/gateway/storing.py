"""Keeping a finished reply, before its client can ask for it."""

from warmroute.api.dialect import Call
from warmroute.api.openai.responses import ResponseCall
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.state import Gateway


async def store_reply(gateway: Gateway, visit: RequestContext, call: Call) -> None:
    if isinstance(call, ResponseCall) and call.store:
        await gateway.replication.store.put(visit.tenant.name, call.response_id, call.record())
