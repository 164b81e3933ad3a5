"""What a test can make the simulated worker say, and how it can make it fail."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

_MOST_REPLIES = 4096
_KEPT_REQUESTS = 64


class ToolCall(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str | dict[str, Any] = "{}"  # text is sent as it is, even if it is not JSON


class Reply(Struct, kw_only=True, forbid_unknown_fields=True):
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    cut: bool = False  # stop halfway through the last part, as if max_tokens had been reached
    when: str = ""  # only for a prompt that holds this text
    repeat: bool = False  # not used up
    # As a parser can: the tokens are counted, and chat carries nothing of them when streamed, or ever.
    swallowed: Literal["stream", "always"] | None = None


class Faults(Struct, kw_only=True, forbid_unknown_fields=True):
    hang: bool = False  # the engine stands still; every other route answers
    unhealthy: bool = False  # /health is 503
    status: int | None = None  # every generation request gets this status at once
    only_done: bool = False  # a stream holds nothing but [DONE]
    die_after_tokens: int | None = None  # each reply that is longer ends there, in the way of `death`
    # reset: the connection breaks. error: vLLM's error event, as when its engine dies.
    # silence: nothing more, as after SIGTERM. eof: the body ends properly, without a finish or [DONE].
    death: Literal["reset", "error", "silence", "eof"] = "reset"
    ignore_ids: bool = False  # chat renders its messages, as before vLLM 0.27
    drop_events: bool = False  # batches reach the replay buffer only
    garble_events: bool = False  # live batches are cut short


class Pause(Struct):
    mode: str | None = None  # None while the engine runs
    open_requests: set[Callable[[], None]] = set()  # each one's way to be aborted

    def abort_all(self) -> int:
        for abort in self.open_requests:
            abort()
        return len(self.open_requests)


class Received(Struct):
    path: str
    headers: dict[str, str]  # names in lower case
    body: Any


class Control:
    """The replies that wait for a request, the faults in force, and the latest requests."""

    def __init__(self) -> None:
        self.faults = Faults()
        self.pause = Pause()
        self.request_count = 0
        self._replies: deque[Reply] = deque(maxlen=_MOST_REPLIES)
        self._requests: deque[tuple[str, Mapping[str, str], bytes]] = deque(maxlen=_KEPT_REQUESTS)

    def script(self, replies: Sequence[Reply]) -> None:
        """Replaces the waiting replies."""
        self._replies.clear()
        self._replies.extend(replies)

    def take_reply(self, prompt_text: Callable[[], str]) -> Reply | None:
        text = prompt_text() if any(reply.when for reply in self._replies) else ""
        reply = next((reply for reply in self._replies if reply.when in text), None)
        if reply and not reply.repeat:
            self._replies.remove(reply)
        return reply

    def set_faults(self, faults: Faults) -> None:
        """Replaces the faults in place, so that open requests meet them too."""
        for name in faults.__struct_fields__:
            setattr(self.faults, name, getattr(faults, name))

    def record(self, path: str, headers: Mapping[str, str], body: bytes) -> None:
        self.request_count += 1
        self._requests.append((path, headers, body))

    def requests(self) -> list[Received]:
        return [
            Received(path, {name.lower(): value for name, value in headers.items()}, _as_json(body))
            for path, headers, body in list(self._requests)
        ]


def _as_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
