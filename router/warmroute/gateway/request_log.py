"""What follows a reply: its metrics, its record, its span and its log line."""

import asyncio
import logging
import time
from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from warmroute.gateway.context import RequestContext
from warmroute.gateway.process.ipc import Answerer
from warmroute.gateway.record import Record
from warmroute.gateway.state import Gateway
from warmroute.storage.rows import Caller

if TYPE_CHECKING:
    from warmroute.gateway.telemetry.tracing import Tracer

_request_log = logging.getLogger("warmroute.request")

# Requests are logged in batches, which keeps this code in the processor's caches and halves its cost.
_DELAY_S = 0.025
_REFUSALS_A_MINUTE, _REFUSALS_OF_ONE_CALLER = 30, 5
_LOGGED_AT_ZERO = ("cached_tokens", "estimated_cached_tokens", "diverged_at_message")


class RequestLog:
    def __init__(self, gateway: Gateway, tracer: "Tracer | None") -> None:
        self._gateway = gateway
        self._tracer = tracer
        self._ended: list[tuple[Record, bool]] = []  # each with whether the status page shows it
        self._minute = 0
        self._refused: Counter[Caller] = Counter()  # those of this minute that are in the audit trail

    def begin(self, ctx: RequestContext) -> None:
        if self._tracer:
            self._tracer.begin(ctx)

    def end(self, ctx: RequestContext) -> None:
        ctx.record.duration_s = ctx.elapsed_s()
        if self._tracer:
            asyncio.get_running_loop().call_soon(self._tracer.end, ctx)
        if not self._ended:
            asyncio.get_running_loop().call_later(_DELAY_S, self.flush)
        self._ended.append((ctx.record, ctx.http.method == "POST" or "upgrade" in ctx.http.headers))

    def end_admin(self, ctx: RequestContext) -> None:
        """Logs every change and every refusal. The status page's steady reading is left out."""
        record, http = ctx.record, ctx.http
        is_refused = record.status in (401, 403)
        if is_refused or http.method not in ("GET", "HEAD"):
            fields = _logged_fields(record) | {"method": http.method}
            _request_log.log(
                logging.WARNING if is_refused else logging.INFO, "admin", extra={"fields": fields}
            )
        has_tried_key = "authorization" in http.headers or "x-api-key" in http.headers
        if is_refused and has_tried_key and self._may_audit(ctx.caller):
            self._gateway.audit("admin.refuse", record.route, {"reason": record.reason}, ctx.caller)

    def _may_audit(self, caller: Caller) -> bool:
        """Limits the refusals that are audited, since anyone could fill the database with them."""
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._refused = minute, Counter()
        if self._refused.total() >= _REFUSALS_A_MINUTE or self._refused[caller] >= _REFUSALS_OF_ONE_CALLER:
            return False
        self._refused[caller] += 1
        return True

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        is_logged = _request_log.isEnabledFor(logging.INFO)
        for record, is_shown in ended:
            self._gateway.metrics.observe(record)
            if is_shown:
                self._gateway.recent.add(record)
            if is_logged:
                _request_log.info("request", extra={"fields": _logged_fields(record)})

    def up_to_date(self, answer: Answerer) -> Answerer:
        """Wraps an answer to another process, so that it includes the requests that are not logged yet."""

        def flushed_first(argument: str) -> bytes:
            self.flush()
            return answer(argument)

        return flushed_first


def _logged_fields(record: Record) -> dict[str, object]:
    fields = asdict(record)
    del fields["started_unix_s"], fields["costs"], fields["rank_count"], fields["is_follow_up"]
    if record.charged_prompt_tokens == record.prompt_tokens:
        del fields["charged_prompt_tokens"]
    fields["failures"] = [f"{failure.worker} {failure.reason}" for failure in record.failures]
    fields["fallbacks"] = [f"{fallback.model}: {fallback.reason}" for fallback in record.fallbacks]
    return {
        name: round(value, 4) if type(value) is float else value
        for name, value in fields.items()
        if value or (value is not None and name in _LOGGED_AT_ZERO)
    }
