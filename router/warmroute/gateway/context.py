"""One client request while it is open, with its record and the headers that its reply will have."""

import logging
import os
import re
import time
from collections import Counter
from functools import lru_cache
from urllib.parse import quote

from aiohttp import web

from warmroute.errors import Fault, RequestError, without_frames
from warmroute.gateway.executor import UNBOUNDED_BYTES
from warmroute.gateway.record import Candidate, Fallback, Record
from warmroute.gateway.reply_stream import ReplyStream
from warmroute.gateway.sessions.store import Session
from warmroute.gateway.wait_limit import WaitLimit
from warmroute.prompt.renderer import Renderer
from warmroute.repairs import headers_for, kind_of
from warmroute.request import JsonObject, Prompt, PromptMode
from warmroute.routing.lease import Lease
from warmroute.storage.rows import Caller
from warmroute.tenants.access import Tenant
from warmroute.tenants.billing import Bill

_log = logging.getLogger(__name__)

_SOURCE_HEADER = "x-warmroute-kv-source"
_LONGEST_PARAM = 120
_LONGEST_LABEL = 200
_SAFE_REQUEST_ID = re.compile(r"[\w.:=+-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class NeedsThreadError(Exception):
    """Work that began on the event loop has turned out to be slow, and must start again in a thread."""


class RequestContext:
    tenant: Tenant  # set once the key is checked
    session: Session | None = None  # set if its path names one

    def __init__(self, http: web.BaseRequest, route: str, path_id: str) -> None:
        self.http = http
        self.path_id = path_id
        self.started_s = time.monotonic()
        self.bill: Bill | None = None  # set once it is admitted
        self.stream: ReplyStream | None = None  # set if the reply is streamed
        self.error: RequestError | None = None  # what the client is told, if the request has failed
        self.has_fallback = False  # whether another model would be asked if this one failed
        self.wait_limit = WaitLimit()
        self.body_bytes = 0
        self.known_bytes = 0  # the part of the body that the conversation cache has parsed and rendered
        self.body_repairs: list[str] = []
        self._repairs: list[str] = []  # all that were made for the model that answers
        # True if even a small body may render slowly: with a client's template, or a model's own code.
        self.may_be_slow = False
        self.placed_s: float | None = None  # the time from its arrival to its first lease
        # A client may use one request id twice, so replies and workers get one of our own.
        self.reply_id = os.urandom(12).hex()
        given_id = http.headers.get("x-request-id")
        request_id = given_id if given_id and _SAFE_REQUEST_ID.fullmatch(given_id) else self.reply_id
        self.record = Record(id=request_id, route=route, started_unix_s=time.time(), address=http.remote)
        if forwarded_for := http.headers.get("x-forwarded-for"):
            self.record.forwarded_for = _as_label(forwarded_for[-_LONGEST_LABEL:])  # proxies add to its end
        self.reply_headers = {"x-request-id": request_id, "request-id": request_id}
        self.trace_headers = _trace_headers(http)

    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_s

    @property
    def work_bytes(self) -> int:
        """The size by which the executor decides where the request is parsed and rendered."""
        return UNBOUNDED_BYTES if self.may_be_slow else self.body_bytes - self.known_bytes

    @property
    def caller(self) -> Caller:
        return Caller(self.record.address, self.record.actor)

    def check_may_run(self, renderer: Renderer) -> None:
        """A model's own code is slow and takes a lock, so work that was started as quick must not call it."""
        if renderer.runs_model_code and not self.may_be_slow:
            self.may_be_slow = True
            raise NeedsThreadError

    def no_such_route(self) -> RequestError:
        return RequestError(f"There is no route {self.http.path[:200]!a}.", Fault.NOT_FOUND)

    def settle_bill(self) -> None:
        if self.bill:
            self.bill.settle()

    def note_tenant(self, tenant: Tenant) -> None:
        self.tenant, self.record.tenant = tenant, tenant.name
        self.record.key_id, self.record.key_name = tenant.key_id or None, tenant.key_name or None

    def note_user(self, body: JsonObject) -> None:
        metadata = body.get("metadata")
        user = body.get("user") or body.get("safety_identifier")
        self.record.user = _as_label(user or (isinstance(metadata, dict) and metadata.get("user_id")))

    def note_model(self, model: str, adapter: str | None) -> None:
        self.record.model = model
        self.reply_headers["x-warmroute-model"] = _as_header(adapter or model)

    def note_prompt(self, mode: PromptMode, prompt_tokens: int, repairs: list[str]) -> None:
        record = self.record
        record.prompt_mode, record.prompt_tokens = mode.value, prompt_tokens
        record.repairs, self._repairs = {}, []
        if repairs:
            self.note_repair(*repairs)
        self.reply_headers["x-warmroute-prompt-mode"] = mode.value

    def note_rendering(self, render_version: str, render_s: float) -> None:
        self.record.render_s = render_s
        self.reply_headers["x-warmroute-render-version"] = render_version

    def note_fallback(self, model: str, error: RequestError) -> None:
        """Bills this model's reply, and clears the record and headers of all but its workers' failures."""
        record = self.record
        if self.bill:
            self.bill.pay_for_rejected_reply()
        record.fallbacks.append(Fallback(model, error.reason))
        record.worker = record.predicted_cached_tokens = record.cached_tokens = record.first_token_s = None
        record.kv_move = record.kv_source = record.estimated_cached_tokens = None
        record.costs, record.missed_tokens, record.tier_tokens = [], {}, {}
        record.charged_prompt_tokens = record.completion_tokens = 0
        for name in [name for name in self.reply_headers if name.startswith("x-warmroute-")]:
            del self.reply_headers[name]

    def note_worker(self, url: str) -> None:
        self.record.worker = self.reply_headers["x-warmroute-worker"] = url

    def note_placement(self, lease: Lease, prompt: Prompt) -> None:
        record = self.record
        predicted_tokens = min(lease.predicted_cached_tokens, prompt.billed_tokens())
        self.note_worker(lease.target.worker)
        if not record.has_cache_use:
            record.predicted_cached_tokens = predicted_tokens
        record.costs = [Candidate.of(cost, lease) for cost in lease.costs]
        record.tier_tokens = _tier_tokens(lease) if predicted_tokens else {}
        self.reply_headers.pop(_SOURCE_HEADER, None)
        if self.placed_s is None:
            self.placed_s, record.queue_s = self.elapsed_s(), lease.waited_s
        self.reply_headers["x-warmroute-predicted-cached-tokens"] = str(predicted_tokens)

    def note_move(self, kind: str, source: str) -> None:
        self.record.kv_move = kind
        self.record.kv_source = self.reply_headers[_SOURCE_HEADER] = source

    def note_failed_move(self) -> None:
        self.record.failed_moves += 1
        self.record.tier_tokens.pop("peer", None)
        self.reply_headers.pop(_SOURCE_HEADER, None)

    def note_first_token(self) -> None:
        if self.record.first_token_s is None:
            self.record.first_token_s = self.elapsed_s()
            self.wait_limit.lift()

    def note_repair(self, *repairs: str) -> None:
        """A stream's client hears only of those that are noted before its first token."""
        self._repairs += repairs
        self.record.repairs = Counter(map(kind_of, self._repairs))
        self.reply_headers |= headers_for(self._repairs)

    def note_failure(self, exception: Exception) -> RequestError:
        """Records an exception as the outcome, and returns what the client is told of it."""
        if isinstance(exception, RequestError):
            error = without_frames(exception)
        else:
            _log.error("request %s hit a bug in the router", self.record.id, exc_info=exception)
            error = RequestError(f"The router failed on request {self.record.id}.", Fault.INTERNAL)
        self.record.outcome, self.record.reason = error.fault.value, error.reason
        self.record.param = error.param and error.param[:_LONGEST_PARAM]
        self.error = error
        return error


def _as_label(value: object) -> str | None:
    label = value[:_LONGEST_LABEL] if isinstance(value, str) else ""
    return label if label and label.isprintable() else None


@lru_cache(maxsize=1024)
def _as_header(name: str) -> str:
    return quote(name, safe="/:@+")


def _tier_tokens(lease: Lease) -> dict[str, int]:
    hit, plan = lease.claim.hit, lease.plan
    places = {"gpu": hit.gpu_tokens, "cpu": hit.cpu_tokens, "disk": hit.disk_tokens}
    if plan is not None:  # after a split, the cached tokens were all on the prefill worker
        places = (
            {"peer": lease.predicted_cached_tokens} if plan.prefill else places | {"peer": plan.moved_tokens}
        )
    return {place: tokens for place, tokens in places.items() if tokens}


def _trace_headers(http: web.BaseRequest) -> dict[str, str]:
    parent = http.headers.get("traceparent")
    if not parent or not _TRACEPARENT.fullmatch(parent):
        return {}
    state = http.headers.get("tracestate", "")
    is_sendable = 0 < len(state) <= 512 and state.isascii() and state.isprintable()
    return {"traceparent": parent, "tracestate": state} if is_sendable else {"traceparent": parent}
