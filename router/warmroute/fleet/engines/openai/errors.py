"""What an endpoint's error means, wherever in its body the provider has put the cause."""

import contextlib
import re
from typing import Any

import msgspec

from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.fleet.client.failures import CLIENT_STATUSES, FailureKind, WorkerError
from warmroute.request import JsonObject

_OVERFLOW = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too long|input token count|maximum prompt length"
    r"|model token limit",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|balance|credit)|exceeded_current_quota|credit balance|(any|available) credits",
    re.IGNORECASE,
)
_FLAGGED = re.compile(r"flagged|moderation|content[_ ]policy", re.IGNORECASE)
_CODE = re.compile(r"[a-z][a-z_]{0,63}")
_MAX_WRAPPINGS = 4
_MAX_MESSAGE_CHARS = 4000
_HINTS = {
    401: "upstream_api_key",
    403: "upstream_api_key",
    404: "the URL and upstream_model",
    407: "the proxy's password",
}


def classify_error(status: int, body: Any) -> RequestError | WorkerError:
    """`body` is a decoded error reply, or the `error` of an event."""
    error = _innermost(body, _MAX_WRAPPINGS)
    message = str(error.get("message") or "The upstream refused the request.")[:_MAX_MESSAGE_CHARS]
    words = f"{error.get('code')} {error.get('type')} {message}"
    # The words do not count in a 400: it may quote the client, who could thus make the account seem empty.
    if status == 402 or (status not in CLIENT_STATUSES and _NO_CREDIT.search(words)):
        return WorkerError(FailureKind.NO_CREDIT, f"says that the account has no credit (status {status})")
    if status == 403 and _FLAGGED.search(words):
        return RequestError(
            message, code="content_filter", reason="The upstream's filter flagged the prompt."
        )
    if status in CLIENT_STATUSES:
        return _client_error(error, message, is_overflow=bool(_OVERFLOW.search(words)))
    if status in (429, 503, 529):
        return WorkerError(FailureKind.BUSY, f"is full or limits our rate (status {status})")
    reason = f"answered with status {status}" + (f"; check {_HINTS[status]}" if status in _HINTS else "")
    return WorkerError(FailureKind.BROKEN if status >= 500 else FailureKind.UNREACHABLE, reason)


def _client_error(error: JsonObject, message: str, *, is_overflow: bool) -> RequestError:
    prompt_tokens, context_tokens = error.get("n_prompt_tokens"), error.get("n_ctx")  # llama.cpp's
    if isinstance(prompt_tokens, int) and isinstance(context_tokens, int):
        return ContextOverflowError(prompt_tokens, context_tokens)
    if is_overflow:
        reason = "The prompt is too long for the upstream."
        return RequestError(message, Fault.CONTEXT_OVERFLOW, reason=reason)
    param, code = error.get("param"), error.get("code")
    return RequestError(
        message,
        param=param if isinstance(param, str) else None,
        code=code if isinstance(code, str) and _CODE.fullmatch(code) else None,
        reason="The upstream refused the request as invalid.",
    )


def _innermost(error: Any, wrappings: int) -> JsonObject:
    """OpenAI's error object, from inside whatever wraps it."""
    inner: Any
    match error:
        case [{"loc": [*_], "msg": str()}, *_]:  # pydantic's, as at Mistral
            problems = [each for each in error if isinstance(each, dict)]
            return {"message": "; ".join(dict.fromkeys(map(_problem, problems)))}
        case [inner, *_]:  # Gemini
            pass
        case {"metadata": {"raw": inner}} if inner:  # OpenRouter quotes its own provider
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                inner = msgspec.json.decode(inner)
        case {"message": dict() | list() as inner}:
            pass
        case {"message": str()}:
            return dict(error)
        case {"error": inner} | {"detail": inner}:
            pass
        case _:
            return dict(error) if isinstance(error, dict) else {"message": error}
    outer = error if isinstance(error, dict) else {}
    return outer | _innermost(inner, wrappings - 1) if wrappings else outer


def _problem(problem: JsonObject) -> str:
    """One validation error. List indexes are left out, so that a fault in every message is told only once."""
    place = problem.get("loc")
    names = [step for step in place if isinstance(step, str)] if isinstance(place, list) else []
    return f"{'.'.join(names).removeprefix('body.')}: {problem.get('msg')}"
