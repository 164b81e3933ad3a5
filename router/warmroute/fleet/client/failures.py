"""Whose fault a failed exchange is: the client's, or the worker's, and in what way."""

import enum
import re
from typing import Any

from warmroute.errors import ContextOverflowError, RequestError

_CONTEXT_LIMIT = re.compile(r"maximum (?:context|model) length (?:is |of |\()(\d+)")
_PROMPT_LENGTH = re.compile(r"(\d+) input tokens|(?:Input length \(|prompt \(length )(\d+)")
_CLIENT_STATUSES = (400, 413, 415, 422)


class FailureKind(enum.StrEnum):
    UNREACHABLE = "unreachable"  # the request never got to the engine
    BUSY = "busy"  # the worker is healthy but full
    OTHER_VERSION = "other_version"  # its add-on refused our render_version
    WRONG_PROMPT = "wrong_prompt"  # it executed other ids than ours
    BROKEN = "broken"  # it failed with the request, which may be the cause


class WorkerError(Exception):
    """Another worker may do better. The reason is logged, so it never quotes the worker's own words."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.judgement = 0  # the worker's `judgement_count` when it failed


def blame(status: int, error: Any) -> RequestError | WorkerError:
    """What an error reply or error event means. `error` is vLLM's error object, or anything in its place."""
    error = error if isinstance(error, dict) else {"message": error}
    if status in _CLIENT_STATUSES:
        return _client_error(error)
    if status == 404 and error.get("message") == "Not Found":  # of the route; a missing model is named
        return RequestError(
            "This model does not serve this route: vLLM either generates or embeds.", param="model"
        )
    if status == 409:
        return WorkerError(FailureKind.OTHER_VERSION, "refused our render_version")
    if status in (429, 503):
        return WorkerError(FailureKind.BUSY, f"is full (status {status})")
    kind = FailureKind.BROKEN if status >= 500 else FailureKind.UNREACHABLE
    return WorkerError(kind, f"answered with status {status}")


def _client_error(error: dict[str, Any]) -> RequestError:
    message, param = str(error.get("message") or "The worker refused the request."), error.get("param")
    limit, length = _CONTEXT_LIMIT.search(message), _PROMPT_LENGTH.search(message)
    if limit:
        # vLLM refuses a very long text without counting its tokens.
        prompt_tokens = int(length[1] or length[2]) if length else int(limit[1]) + 1
        return ContextOverflowError(prompt_tokens, int(limit[1]))
    return RequestError(message, param=param if isinstance(param, str) else None)
