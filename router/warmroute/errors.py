"""The errors of a request. Each dialect turns them into the status and wording that its clients expect."""

import enum
import re
from typing import TypeVar

_Error = TypeVar("_Error", bound=Exception)

# Error messages put a client's text in quotes and our own names in backticks, so removing what is quoted
# makes a message safe to log. An apostrophe inside a word does not start a quotation.
_QUOTED = re.compile(r"""(?<!\w)['"].*['"]|(?<!\w)['"].*""", re.DOTALL)
_LONGEST_REASON = 400


class Fault(enum.Enum):
    INVALID = "invalid"
    CONTEXT_OVERFLOW = "context_overflow"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    UNKNOWN_MODEL = "unknown_model"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    WRONG_METHOD = "wrong_method"
    NO_UPGRADE = "no_upgrade"  # a proxy has taken the headers off a WebSocket handshake
    SLOW_SENDER = "slow_sender"
    TOO_LARGE = "too_large"
    RATE_LIMITED = "rate_limited"  # this tenant asks for too much
    BUDGET_SPENT = "budget_spent"  # unlike a rate limit, a short wait does not help
    NO_CREDIT = "no_credit"  # the operator's account at an upstream is empty
    OVERLOADED = "overloaded"  # all tenants together ask for too much
    UNAVAILABLE = "unavailable"  # no worker, or no Redis, can serve it for now
    WORKER_FAILED = "worker_failed"
    INTERNAL = "internal"


class RequestError(Exception):
    """One request is refused or has failed. The message goes to its client, never to a log.

    Give a `reason` if the message holds a client's, a template's or a worker's words outside quotes.
    """

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.INVALID,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: float | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.fault = fault
        self.param = param
        self.code = code  # an upstream's own, in place of the fault's
        self.retry_after_s = retry_after_s
        self._reason = reason

    @property
    def reason(self) -> str:
        """The message as it may be logged, without any text of the prompt."""
        if self._reason is not None or self.fault not in (Fault.INVALID, Fault.NOT_FOUND):
            return (self._reason or self.message)[:_LONGEST_REASON]
        return _QUOTED.sub("'…'", self.message[:_LONGEST_REASON])


class ContextOverflowError(RequestError):
    """The prompt leaves no room for a reply. Agents recognise the wording, and compact their history."""

    def __init__(self, prompt_tokens: int, context_tokens: int, at_least: bool = False) -> None:
        super().__init__(
            f"This model's maximum context length is {context_tokens} tokens. "
            f"However, your prompt has {'at least ' * at_least}{prompt_tokens} tokens, "
            "which leaves no room for a reply.",
            Fault.CONTEXT_OVERFLOW,
        )
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


class LongWaitError(RequestError):
    """The request goes to a fallback, though its own model might still answer it."""

    def __init__(self, message: str = "The wait for a worker is longer than `fallback_after_s`.") -> None:
        super().__init__(message, Fault.OVERLOADED)


class PausedError(RequestError):
    """Every worker is paused. A trainer knows vLLM's own error object, so it gets that unchanged."""

    def __init__(self, written: dict[str, object]) -> None:
        super().__init__(str(written.get("message")), Fault.UNAVAILABLE, reason="The workers are paused.")
        self.written = written


class SetupError(Exception):
    """The operator's files or settings cannot be used. The message is one line that names the cause."""


def without_frames(error: _Error) -> _Error:
    """Drops the traceback, which would keep the request's body and ids alive until a full collection."""
    error.__traceback__ = error.__context__ = None
    return error
