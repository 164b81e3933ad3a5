"""The open sessions of one process, and their traces."""

from __future__ import annotations

import asyncio
from array import array
from collections.abc import Callable, Iterable

import msgspec

from warmroute.api.traces import BreakReason, TraceRecord
from warmroute.errors import Fault, RequestError
from warmroute.request import JsonObject, Request
from warmroute.settings import ServerSettings

_OBJECT_BYTES = 1024  # what a session or a trace takes besides its arrays
_SHARE_FOR_NEW_SESSIONS = 0.75  # the rest of the store lets the open ones finish


class Trace(msgspec.Struct, kw_only=True, eq=False):
    """One call. It holds only the part of its prompt that its parent lacks, and no text."""

    trace_id: str
    model: str
    parent: Trace | None
    break_reason: BreakReason | None
    new_prompt_ids: array[int]
    sampled_ids: array[int]
    logprobs: array[float]
    finish_reason: str
    weight_versions: list[JsonObject] | None

    def all_ids(self) -> array[int]:
        """Its whole prompt, and what was sampled."""
        line, ids = [self], array("I")
        while parent := line[-1].parent:
            line.append(parent)
        for trace in reversed(line):
            ids += trace.new_prompt_ids
            ids += trace.sampled_ids
        return ids

    def as_record(self, session_id: str, *, as_delta: bool) -> TraceRecord:
        prompt = self.new_prompt_ids
        if self.parent and not as_delta:
            prompt = self.parent.all_ids() + prompt
        return TraceRecord(
            trace_id=self.trace_id,
            session_id=session_id,
            model=self.model,
            prompt_ids=prompt.tolist(),
            completion_token_ids=self.sampled_ids.tolist(),
            logprobs=self.logprobs.tolist(),
            finish_reason=self.finish_reason,
            weight_versions=self.weight_versions,
            parent_trace_id=self.parent.trace_id if self.parent else None,
            break_reason=self.break_reason,
        )


class Session(msgspec.Struct, kw_only=True, eq=False):
    owner: str
    id: str
    overrides: Request  # what the trainer's `sampling_params` come to
    keeps_sampled_ids: bool
    size_bytes: int  # at first, that of the body which opened it
    traces: list[Trace] = []
    by_key: dict[bytes, Trace] = {}  # the newest trace for each key of a history
    expiry: asyncio.TimerHandle | None = None


class SessionStore:
    """Nothing is evicted, since a trainer would then learn from part of an episode."""

    def __init__(self, settings: Callable[[], ServerSettings]) -> None:
        self._settings = settings
        self._sessions: dict[tuple[str, str], Session] = {}
        self._size_bytes = 0

    def open(self, session: Session) -> None:
        if (session.owner, session.id) in self._sessions:
            raise RequestError(f"The session {session.id!a} is already open.", Fault.CONFLICT)
        self.check_room(_SHARE_FOR_NEW_SESSIONS, session.size_bytes)
        session.size_bytes += _OBJECT_BYTES
        self._size_bytes += session.size_bytes
        self._sessions[session.owner, session.id] = session
        self._renew(session)

    def get(self, owner: str, session_id: str) -> Session:
        if (session := self._sessions.get((owner, session_id))) is None:
            raise _not_open(session_id)
        self._renew(session)
        return session

    def add(self, session: Session, trace: Trace, keys: Iterable[bytes]) -> None:
        if self.get(session.owner, session.id) is not session:  # it was closed and opened again meanwhile
            raise _not_open(session.id)
        session.traces.append(trace)
        session.by_key.update(dict.fromkeys(keys, trace))
        size_bytes = _OBJECT_BYTES + 4 * (len(trace.new_prompt_ids) + 2 * len(trace.sampled_ids))
        session.size_bytes += size_bytes
        self._size_bytes += size_bytes

    def close(self, session: Session) -> None:
        del self._sessions[session.owner, session.id]
        self._size_bytes -= session.size_bytes
        if session.expiry:
            session.expiry.cancel()

    def check_room(self, share: float = 1.0, more_bytes: int = 0) -> None:
        if self._size_bytes + more_bytes >= share * (self._settings().session_store_mib << 20):
            message = (
                "The store of sessions is full. Delete those that you have read, or raise session_store_mib."
            )
            raise RequestError(message, Fault.UNAVAILABLE, retry_after_s=5)

    def _renew(self, session: Session) -> None:
        if session.expiry:
            session.expiry.cancel()
        session.expiry = asyncio.get_running_loop().call_later(
            self._settings().session_idle_s, self.close, session
        )


def _not_open(session_id: str) -> RequestError:
    return RequestError(f"There is no open session {session_id[:200]!a} on this router.", Fault.NOT_FOUND)
