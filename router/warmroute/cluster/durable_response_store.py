"""Stored responses in the database.

A reply must be able to end while the database is down. So a response that it does not take waits in the
interim store, which is the one that a router without a database has, and is moved once the database is back.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster.response_store import ResponseStore
from warmroute.errors import Fault, RequestError
from warmroute.storage import responses as statements
from warmroute.storage.database import Database

_log = logging.getLogger(__name__)

_Found = TypeVar("_Found")

_PUT_WAIT_S = 2.0  # the longest that the end of a reply waits for the database
_TIMEOUT_S = 5.0
_MOVE_INTERVAL_S = 0.5
_EXPIRY_INTERVAL_S = 60.0
_EXPIRED_AT_ONCE = 256
_UNAVAILABLE = (
    "Stored responses are unavailable while the database is down. "
    "Retry, or send the whole conversation without previous_response_id."
)


class DurableResponseStore:
    """It has the methods of a `ResponseStore`."""

    def __init__(self, database: Database, interim: ResponseStore) -> None:
        self._interim = interim
        self._reader, self._writer = database.new_thread(), database.new_thread()
        self._waiting: dict[tuple[str, str], float] = {}  # each one's expiry, by owner and id
        self._is_down = False  # while it is set, no reply waits for the database
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        steps = (
            (self._probe, _MOVE_INTERVAL_S),
            (self.move_waiting, _MOVE_INTERVAL_S),
            (self.delete_expired, _EXPIRY_INTERVAL_S),
        )
        self._tasks = [asyncio.create_task(_repeat(*step)) for step in steps]

    async def close(self) -> int:
        """Returns how many responses the database still lacks."""
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(RequestError, TimeoutError):
            async with asyncio.timeout(_PUT_WAIT_S):
                await self.move_waiting()
        return len(self._waiting)

    async def put(
        self, owner: str, response_id: str, record: bytes, turns: Sequence[StoredTurn] = ()
    ) -> None:
        expires_unix_s = time.time() + self._interim.ttl_s
        if not self._is_down:
            try:
                await self._add(owner, response_id, record, turns, expires_unix_s, _PUT_WAIT_S)
                return
            except RequestError as error:
                self._is_down = True
                if not self._waiting:
                    _log.error("new stored responses wait for the database: %s", error.message)
        await self._interim.put(owner, response_id, record, turns)
        self._waiting[owner, response_id] = expires_unix_s

    async def get(self, owner: str, response_id: str) -> bytes | None:
        return await self._find(self._interim.get, self._read_record, owner, response_id)

    async def get_with_turns(self, owner: str, response_id: str) -> tuple[bytes, list[StoredTurn]] | None:
        return await self._find(self._interim.get_with_turns, self._read_conversation, owner, response_id)

    async def delete(self, owner: str, response_id: str) -> bool:
        if await self.get(owner, response_id) is None:
            return False
        with _hiding_the_cause():
            was_in_database = await self._delete(owner, response_id)
        try:
            await self._interim.delete(owner, response_id)
        except RequestError:
            if not was_in_database:
                raise
        self._waiting.pop((owner, response_id), None)
        return True

    async def move_waiting(self) -> None:
        for (owner, response_id), expires_unix_s in list(self._waiting.items()):
            if found := await self._interim.get_with_turns(owner, response_id):
                await self._add(owner, response_id, *found, expires_unix_s, _TIMEOUT_S)
                if not await self._interim.delete(owner, response_id):  # its owner deleted it meanwhile
                    await self._delete(owner, response_id)
            else:
                _log.error("%s was evicted or deleted while it waited for the database", response_id)
            self._waiting.pop((owner, response_id), None)

    async def delete_expired(self) -> None:
        find = partial(statements.expired_responses, now_unix_s=time.time(), count=_EXPIRED_AT_ONCE)
        while expired := await self._reader.run_for_request(find, _TIMEOUT_S):
            for owner, response_id in expired:
                await self._delete(owner, response_id)

    async def _probe(self) -> None:
        if self._is_down:
            await self._delete(owner="", response_id="")  # a write that changes nothing
            self._is_down = False

    async def _find(
        self,
        in_interim: Callable[[str, str], Awaitable[_Found | None]],
        in_database: Callable[[str, str], Awaitable[_Found | None]],
        owner: str,
        response_id: str,
    ) -> _Found | None:
        """Looks in the interim store and then in the database, the order in which responses move.

        A response counts as unknown only if both stores answer that they lack it.
        """
        if not response_id.isprintable():  # the database would refuse it
            return None
        redis_error = None
        try:
            if found := await in_interim(owner, response_id):
                return found
        except RequestError as error:
            redis_error = error
        with _hiding_the_cause():
            found = await in_database(owner, response_id)
        if found is None and redis_error:
            raise redis_error
        return found

    async def _add(
        self,
        owner: str,
        response_id: str,
        record: bytes,
        turns: Sequence[StoredTurn],
        expires_unix_s: float,
        timeout_s: float,
    ) -> None:
        await self._writer.run_for_request(
            lambda each: statements.add_response(each, owner, response_id, record, turns, expires_unix_s),
            timeout_s,
        )

    async def _read_record(self, owner: str, response_id: str) -> bytes | None:
        return await self._reader.run_for_request(
            lambda each: statements.read_record(each, owner, response_id, time.time()), _TIMEOUT_S
        )

    async def _read_conversation(self, owner: str, response_id: str) -> tuple[bytes, list[StoredTurn]] | None:
        found = await self._reader.run_for_request(
            lambda each: statements.read_conversation(each, owner, response_id, time.time()), _TIMEOUT_S
        )
        return None if found is None else (found[0], [StoredTurn(*turn) for turn in found[1]])

    async def _delete(self, owner: str, response_id: str) -> bool:
        return await self._writer.run_for_request(
            lambda each: statements.delete_response(each, owner, response_id, time.time()), _TIMEOUT_S
        )


@contextlib.contextmanager
def _hiding_the_cause() -> Iterator[None]:
    """Keeps the cause of a database's failure from the client, since it names the database's address."""
    try:
        yield
    except RequestError as error:
        raise RequestError(_UNAVAILABLE, Fault.UNAVAILABLE, retry_after_s=2, reason=error.message) from None


async def _repeat(step: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        with contextlib.suppress(RequestError):  # the database or Redis is down, which is logged elsewhere
            await step()
        await asyncio.sleep(pause_s)
