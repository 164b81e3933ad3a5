"""The status, code and wording of each fault, in each dialect. Clients decide by these whether to retry."""

import math
from typing import NamedTuple

import msgspec

from warmroute.api.dialect import ErrorReply
from warmroute.errors import ContextOverflowError, Fault, PausedError, RequestError
from warmroute.request import JsonObject

# Bounds for Retry-After. Without the header, the SDKs use up all their retries in two seconds. If it is above
# a minute, Claude Code gives up.
_DEFAULT_WAIT_S = 2
_LONGEST_WAIT_S = 60
_WORTH_WAITING_FOR = frozenset({Fault.RATE_LIMITED, Fault.OVERLOADED, Fault.UNAVAILABLE})
_BAD_REQUEST = "invalid_request_error"


class _Wording(NamedTuple):
    status: int
    openai_type: str
    openai_code: str | None
    anthropic_type: str


_WORDING = {
    Fault.INVALID: _Wording(400, _BAD_REQUEST, None, _BAD_REQUEST),
    Fault.CONTEXT_OVERFLOW: _Wording(400, _BAD_REQUEST, "context_length_exceeded", _BAD_REQUEST),
    Fault.UNAUTHENTICATED: _Wording(401, "authentication_error", "invalid_api_key", "authentication_error"),
    Fault.FORBIDDEN: _Wording(403, "permission_error", "permission_denied", "permission_error"),
    Fault.UNKNOWN_MODEL: _Wording(404, _BAD_REQUEST, "model_not_found", "not_found_error"),
    Fault.NOT_FOUND: _Wording(404, _BAD_REQUEST, "not_found", "not_found_error"),
    Fault.CONFLICT: _Wording(409, _BAD_REQUEST, "conflict", _BAD_REQUEST),
    Fault.WRONG_METHOD: _Wording(405, _BAD_REQUEST, "method_not_allowed", _BAD_REQUEST),
    Fault.NO_UPGRADE: _Wording(426, _BAD_REQUEST, "upgrade_required", _BAD_REQUEST),
    Fault.SLOW_SENDER: _Wording(408, _BAD_REQUEST, "request_timeout", "timeout_error"),
    Fault.TOO_LARGE: _Wording(413, _BAD_REQUEST, "request_too_large", "request_too_large"),
    Fault.RATE_LIMITED: _Wording(429, "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"),
    Fault.BUDGET_SPENT: _Wording(402, "insufficient_quota", "insufficient_quota", "billing_error"),
    Fault.NO_CREDIT: _Wording(402, "insufficient_quota", "insufficient_quota", "billing_error"),
    # Not `server_is_overloaded`, which Codex takes as final.
    Fault.OVERLOADED: _Wording(503, "server_error", "overloaded", "overloaded_error"),
    Fault.UNAVAILABLE: _Wording(503, "server_error", "unavailable", "api_error"),
    Fault.WORKER_FAILED: _Wording(502, "server_error", "worker_failed", "api_error"),
    Fault.INTERNAL: _Wording(500, "server_error", "internal_error", "api_error"),
}
_FAILED_RESPONSE_CODES = {
    Fault.CONTEXT_OVERFLOW: "context_length_exceeded",
    Fault.INVALID: "invalid_prompt",
    Fault.BUDGET_SPENT: "insufficient_quota",
    Fault.NO_CREDIT: "insufficient_quota",
}

# On this event, clients open a new WebSocket and resend their whole history. So we also send it when the
# router is stopping.
CONNECTION_LIMIT_EVENT = msgspec.json.encode(
    {
        "type": "error",
        "status": 400,
        "error": {
            "type": _BAD_REQUEST,
            "code": "websocket_connection_limit_reached",
            "message": "This connection has reached its end. Open a new one to continue.",
            "param": None,
        },
    }
)


def openai_error(error: RequestError, request_id: str) -> ErrorReply:
    return _reply(_WORDING[error.fault].status, error, openai_error_body(error), request_id)


def responses_error(error: RequestError, request_id: str) -> ErrorReply:
    reply = openai_error(error, request_id)
    if error.fault is Fault.RATE_LIMITED:
        reply.status = 503  # Codex does not retry a 429
    return reply


def socket_error_event(error: RequestError) -> bytes:
    """An error of the Responses API as a WebSocket event, in which `code` must be a string."""
    reply, details = responses_error(error, ""), openai_error_body(error)["error"]
    details["code"] = str(details.get("code") or "invalid_request")
    if error.fault is Fault.NOT_FOUND and error.param == "previous_response_id":
        reply.status, details["code"] = 400, "previous_response_not_found"
    wait = (
        {"headers": {"retry-after": reply.headers["Retry-After"]}} if "Retry-After" in reply.headers else {}
    )
    return msgspec.json.encode({"type": "error", "status": reply.status, "error": details, **wait})


def anthropic_error(error: RequestError, request_id: str) -> ErrorReply:
    status = 529 if error.fault is Fault.OVERLOADED else _WORDING[error.fault].status
    reply = _reply(status, error, anthropic_error_body(error, request_id), request_id)
    reply.headers["request-id"] = request_id
    return reply


def openai_error_body(error: RequestError) -> JsonObject:
    if isinstance(error, PausedError):
        return {"error": dict(error.written)}
    wording = _WORDING[error.fault]
    return {
        "error": {
            "message": error.message,
            "type": wording.openai_type,
            "param": error.param,
            "code": error.code or wording.openai_code,
        }
    }


def anthropic_error_body(error: RequestError, request_id: str) -> JsonObject:
    message = error.message
    if isinstance(error, ContextOverflowError):  # Claude Code compacts on exactly these words
        maximum = min(error.context_tokens, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {maximum} maximum"
    elif error.fault is Fault.CONTEXT_OVERFLOW:
        message = f"prompt is too long: {message}"
    details = {"type": _WORDING[error.fault].anthropic_type, "message": message}
    return {"type": "error", "error": details, "request_id": request_id}


def failed_response_error(error: RequestError) -> JsonObject:
    """The `error` of a `response.failed` event. Codex reads the wait out of the message."""
    if error.fault in _WORTH_WAITING_FOR:
        message = f"{error.message} Please try again in {_wait_s(error)}s."
        return {"code": "rate_limit_exceeded", "message": message}
    return {"code": _FAILED_RESPONSE_CODES.get(error.fault, "server_error"), "message": error.message}


def _reply(status: int, error: RequestError, body: JsonObject, request_id: str) -> ErrorReply:
    headers = {"Content-Type": "application/json", "x-request-id": request_id}
    if error.fault in (Fault.BUDGET_SPENT, Fault.NO_CREDIT):
        headers["x-should-retry"] = "false"
    elif error.fault in _WORTH_WAITING_FOR or error.retry_after_s is not None:
        headers["Retry-After"] = str(_wait_s(error))
    if error.fault is Fault.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    return ErrorReply(status, headers, msgspec.json.encode(body))


def _wait_s(error: RequestError) -> int:
    wait_s = _DEFAULT_WAIT_S if error.retry_after_s is None else error.retry_after_s
    return max(math.ceil(min(wait_s, _LONGEST_WAIT_S)), 1)
