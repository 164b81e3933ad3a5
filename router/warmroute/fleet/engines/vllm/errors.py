"""vLLM's words for a request that it refuses."""

import re
from typing import Any

from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError, classify_status

_CONTEXT_LIMIT = re.compile(r"maximum (?:context|model) length (?:is |of |\()(\d{1,12})")
_PROMPT_LENGTH = re.compile(r"\b(\d{1,12}) input tokens|(?:Input length \(|prompt \(length )(\d{1,12})")


def classify_error(status: int, error: Any) -> RequestError | WorkerError:
    """What an error reply or error event means. `error` is vLLM's error object, or anything in its place."""
    message = error.get("message") if isinstance(error, dict) else error
    if status == 404 and message == "Not Found":  # of the route; a missing model is named
        return RequestError(
            "This model does not serve this route: vLLM either generates or embeds or scores.", param="model"
        )
    if status == 409:
        return WorkerError(FailureKind.OTHER_VERSION, "refused our render_version")
    return classify_status(status, error, read_overflow)


def read_overflow(message: str) -> ContextOverflowError | None:
    limit, length = _CONTEXT_LIMIT.search(message), _PROMPT_LENGTH.search(message)
    if not limit:
        return None
    # vLLM refuses a very long text without counting its tokens.
    return ContextOverflowError(int(length[1] or length[2]) if length else int(limit[1]) + 1, int(limit[1]))
