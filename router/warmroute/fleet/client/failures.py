"""Whose fault a failed exchange is: the client's, or the worker's, and in what way."""

import enum
import errno
from collections.abc import Callable
from typing import Any

from warmroute.errors import ContextOverflowError, Fault, RequestError

CLIENT_STATUSES = (400, 413, 415, 422)
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class FailureKind(enum.StrEnum):
    UNREACHABLE = "unreachable"  # the request never got to the engine
    BUSY = "busy"  # the worker is healthy but full
    OTHER_VERSION = "other_version"  # its add-on refused our render_version
    WRONG_PROMPT = "wrong_prompt"  # it executed other ids than ours
    NO_CREDIT = "no_credit"  # the operator's account at an upstream is empty
    BROKEN = "broken"  # it failed with the request, which may be the cause


class WorkerError(Exception):
    """Another worker may do better. The reason is logged, so it never quotes the worker's own words."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.health_changes = 0  # the worker's `health_changes` when it failed


class WorkerPausedError(WorkerError):
    """A trainer has paused the worker, which refuses new requests with this error object."""

    def __init__(self, refusal: dict[str, Any]) -> None:
        super().__init__(FailureKind.BUSY, "is paused")
        self.refusal = refusal


def broken(reason: str) -> WorkerError:
    return WorkerError(FailureKind.BROKEN, reason)


def classify_status(
    status: int, error: Any, read_overflow: Callable[[str], ContextOverflowError | None]
) -> RequestError | WorkerError:
    """`error` is OpenAI's error object, or anything in its place."""
    error = error if isinstance(error, dict) else {"message": error}
    if status in CLIENT_STATUSES:
        message, param = str(error.get("message") or "The worker refused the request."), error.get("param")
        return read_overflow(message) or RequestError(
            message,
            param=param if isinstance(param, str) else None,
            reason=f"the worker refused the request with status {status}",  # its words may quote the prompt
        )
    if status in (429, 503):
        return WorkerError(FailureKind.BUSY, f"is full (status {status})")
    kind = FailureKind.BROKEN if status >= 500 else FailureKind.UNREACHABLE
    return WorkerError(kind, f"answered with status {status}")


def is_out_of_resources(error: OSError) -> bool:
    """Whether the router lacked a descriptor or memory for a connection, which is no worker's fault."""
    return error.errno in _OUT_OF_RESOURCES


def classify_connect_error(error: OSError) -> RequestError | WorkerError:
    if is_out_of_resources(error):
        message = f"The router is overloaded: it cannot open a connection ({error.strerror})."
        return RequestError(message, Fault.OVERLOADED, retry_after_s=1)
    return WorkerError(FailureKind.UNREACHABLE, f"cannot be reached ({error.strerror or 'timed out'})")
