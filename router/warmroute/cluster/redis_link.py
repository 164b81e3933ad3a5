"""The one module that speaks to Redis: the keys, the commands, and whether it answers.

Redis may lose its data at any time. Its epoch tells when it has: a random value in a key, joined with the
server's run id. A new epoch makes every replica write back what it holds. That is the refill, and while it
lasts, a missing key does not prove that a response is gone.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, ReadOnlyError, RedisError, ResponseError

from warmroute.errors import SetupError

_log = logging.getLogger(__name__)

_PREFIX = "warmroute:v1:"
_EPOCH_KEY = _PREFIX + "epoch"  # a random value; another one means that the data was lost
_REPORTS_KEY = _PREFIX + "reports"
WORKERS_KEY = _PREFIX + "workers"
ADAPTERS_KEY = _PREFIX + "adapters"
_RESPONSE_PREFIX = _PREFIX + "response:"
_TURNS_PREFIX = _PREFIX.encode() + b"turns:"
_BEHIND_KEY = _PREFIX + "behind"  # exists while any replica holds a record that Redis refuses
# Renamed to _BEHIND_KEY when that is needed, because a full Redis makes no new key but still renames one.
_SPARE_KEY = _PREFIX + "spare"

TOMBSTONE = b"deleted"  # the value under the key of a response that has been deleted

Hash = dict[bytes, bytes]

_TIMEOUT_S = 2.0
_MAX_CONNECTIONS = 32
_KEPT_REPORTS = 1024
_READ_BLOCK_MS = 1000
_ABANDONED_AFTER_MS = 600_000  # what no replica has touched for this long is dropped
_REFILL_S = 2.0  # how long the replicas get to write back what Redis lost or missed
_BEHIND_MS = 3000  # how long _BEHIND_KEY lives: several retries of a refused write


class RedisDownError(Exception):
    """Redis failed or was too slow. The message never holds the URL."""


class TurnsToWrite(NamedTuple):
    chain: bytes  # names the hash that holds one conversation
    values: Mapping[int, bytes]  # by serial
    first_serial: int  # the conversation's first turn. If Redis lacks it, it has lost the earlier turns
    ttl_s: float


class RedisLink:
    def __init__(self, url: str) -> None:
        self.up = False
        self.losses = 0  # how often the epoch has changed
        self.refuses_writes = False  # it answers, but is full or read-only
        self._pool = _connection_pool(url)
        self._redis: Any = Redis(connection_pool=self._pool)
        self._epoch: bytes | None = None
        self._refilled_at = 0.0
        self._behind_until = 0.0
        self._outage_logged = False
        self._evicted_count: int | None = None  # by Redis's own count, at the first probe or last warning

    @property
    def epoch(self) -> bytes:
        """It changes when Redis is emptied, and at a restart, which may bring older data back."""
        return self._epoch or b""

    @property
    def is_refilling(self) -> bool:
        return time.monotonic() < self._refilled_at

    async def close(self) -> None:
        with contextlib.suppress(RedisDownError):
            async with _deadline():
                await self._pool.disconnect()

    async def probe(self) -> None:
        """Sets `up`, and adds to `losses` if Redis has been emptied or restarted since the last probe."""
        commands = self._redis.pipeline(transaction=False)
        for key in (_EPOCH_KEY, _REPORTS_KEY, WORKERS_KEY, ADAPTERS_KEY):
            commands.pexpire(key, _ABANDONED_AFTER_MS)
        try:
            _, epoch = await self._run_with_epoch(commands)
        except RedisDownError as error:
            self._note_outage(error)
        else:
            self._note_answer(epoch)
            await self._warn_of_evictions()

    async def append_report(self, sender: str, report: bytes) -> None:
        async with _deadline():
            await self._redis.xadd(_REPORTS_KEY, {sender: report}, maxlen=_KEPT_REPORTS)

    async def last_report_id(self) -> bytes:
        async with _deadline():
            entries = await self._redis.xrevrange(_REPORTS_KEY, count=1)
        return entries[0][0] if entries else b"0-0"

    async def reports_after(self, report_id: bytes) -> list[tuple[bytes, str, bytes]]:
        """The reports after this one, each as (id, sender, report). Waits a second if there are none."""
        async with _deadline(_TIMEOUT_S + _READ_BLOCK_MS / 1000):
            streams = await self._redis.xread({_REPORTS_KEY: report_id}, count=256, block=_READ_BLOCK_MS)
        return [
            (entry_id, sender.decode(errors="replace"), report)
            for _, entries in streams or ()
            for entry_id, fields in entries
            for sender, report in fields.items()
        ]

    async def update_hash(self, key: str, update: Callable[[Hash], Hash]) -> None:
        """Reads a hash, has `update` say what it should hold, and writes only the difference."""
        async with _deadline():
            stored = await self._redis.hgetall(key)
        wanted = update(stored)
        commands = self._redis.pipeline(transaction=False)
        if changed := {field: value for field, value in wanted.items() if stored.get(field) != value}:
            commands.hset(key, mapping=changed).pexpire(key, _ABANDONED_AFTER_MS)
        if dropped := stored.keys() - wanted.keys():
            commands.hdel(key, *dropped)
        async with _deadline():
            await commands.execute()  # sends nothing if there is no command

    async def add_record(
        self, key: str, record: bytes, ttl_s: float, turns: TurnsToWrite | None
    ) -> tuple[bool, bool]:
        """Writes the record unless its key exists, and adds the turns to its conversation.

        Returns whether the key holds a tombstone, and whether Redis has the conversation from its start.
        """
        commands = self._redis.pipeline(transaction=True)
        commands.set(_record_name(key), record, px=_milliseconds(ttl_s), nx=True)
        commands.getrange(_record_name(key), 0, len(TOMBSTONE))
        if turns:
            name = _TURNS_PREFIX + turns.chain
            commands.hexists(name, turns.first_serial)
            if turns.values:
                commands.hset(name, mapping=turns.values)
            commands.pexpire(name, _milliseconds(turns.ttl_s))
        results = await self._run_writes(commands)
        return results[1] == TOMBSTONE, not turns or turns.first_serial in turns.values or bool(results[2])

    async def read_record(self, key: str) -> bytes | None:
        record: bytes | None = await self._in_this_epoch("GET", _record_name(key))
        if not record:
            self.raise_if_incomplete()
        return record

    async def read_turns(self, chain: bytes, serials: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = await self._in_this_epoch("HMGET", _TURNS_PREFIX + chain, *serials)
        return values

    async def drop_records(self, keys: Sequence[str], turns: Sequence[tuple[bytes, int]]) -> None:
        commands = self._redis.pipeline(transaction=False)
        if keys:
            commands.delete(*map(_record_name, keys))
        for chain, serial in turns:
            commands.hdel(_TURNS_PREFIX + chain, serial)
        async with _deadline():
            await commands.execute()

    async def write_tombstones(self, keys: Sequence[str], ttl_s: float) -> None:
        commands = self._redis.pipeline(transaction=False)
        for key in keys:
            commands.set(_record_name(key), TOMBSTONE, px=_milliseconds(ttl_s))
        await self._run_writes(commands)

    async def tombstones_among(self, keys: Sequence[str]) -> list[str]:
        commands = self._redis.pipeline(transaction=False)
        for key in keys:
            commands.getrange(_record_name(key), 0, len(TOMBSTONE))
        async with _deadline():
            return [
                key for key, start in zip(keys, await commands.execute(), strict=True) if start == TOMBSTONE
            ]

    def raise_if_incomplete(self) -> None:
        """Call it when a key is missing. Raises if another replica may still be about to write it."""
        if self.is_refilling or self.refuses_writes:
            raise RedisDownError("it is full, or being refilled")

    async def _in_this_epoch(self, *command: str | bytes) -> Any:
        """Runs one command, and raises if Redis has lost its data since the last probe."""
        results, epoch = await self._run_with_epoch(
            self._redis.pipeline(transaction=False).execute_command(*command)
        )
        if epoch != self._epoch:
            raise RedisDownError("it has just been emptied or restarted")
        return results[0]

    async def _run_with_epoch(self, commands: Any) -> tuple[list[Any], bytes]:
        """Runs the commands, and returns their results with the epoch. Also learns if Redis takes writes."""
        # The key's value is the cause that other replicas log once it has become _BEHIND_KEY.
        commands.set(_SPARE_KEY, "it has refused another replica's", nx=True, px=_ABANDONED_AFTER_MS)
        commands.set(_EPOCH_KEY, secrets.token_hex(8), nx=True).info("server").mget(_EPOCH_KEY, _BEHIND_KEY)
        async with _deadline():
            *results, _, written, server, state = await commands.execute(raise_on_error=False)
            if isinstance(written, ReadOnlyError):  # after a failover, new connections reach the new primary
                await self._pool.disconnect()
        server = server if isinstance(server, dict) else {}  # an ACL may forbid INFO
        if (mode := server.get("redis_mode") or server.get("server_mode")) in ("cluster", "sentinel"):
            raise RedisDownError(f"it runs in {mode} mode, which is not supported. Name one plain server")
        for result in (*results, state):
            if isinstance(result, Exception):
                raise RedisDownError(str(result))
        epoch, behind = state
        self._note_writes(str(written) if isinstance(written, Exception) else behind and behind.decode())
        return results, b"%b/%b" % (epoch or b"", str(server.get("run_id", ""))[:16].encode())

    async def _run_writes(self, commands: Any) -> list[Any]:
        """If Redis refuses them, tells the other replicas that it lacks records, and raises."""
        async with _deadline():
            try:
                results: list[Any] = await commands.execute()
            except ResponseError as error:
                # The library's message quotes the command, and so a client's text.
                cause = "it is out of memory" if isinstance(error, OutOfMemoryError) else type(error).__name__
            else:
                return results
            self._note_writes(cause)
            self._behind_until = time.monotonic() + _BEHIND_MS / 1000
            mark = self._redis.pipeline(transaction=False).rename(_SPARE_KEY, _BEHIND_KEY)
            await mark.pexpire(_BEHIND_KEY, _BEHIND_MS).execute(raise_on_error=False)
        raise RedisDownError(cause)

    async def _warn_of_evictions(self) -> None:
        with contextlib.suppress(RedisDownError):  # an ACL may forbid INFO
            async with _deadline():
                count = (await self._redis.info("stats")).get("evicted_keys", 0)
            if self._evicted_count is None or count < self._evicted_count:
                self._evicted_count = count
            elif count > 2 * self._evicted_count:
                self._evicted_count = count
                _log.warning(
                    "Redis has evicted %d keys, so stored responses can be lost. "
                    "Give it more memory, and set its maxmemory-policy to noeviction",
                    count,
                )

    def _note_writes(self, refusal: str | None) -> None:
        if not refusal and time.monotonic() < self._behind_until:
            return
        if refusal and not self.refuses_writes:
            _log.warning("Redis refuses writes, so new responses stay on their own replica: %s", refusal)
        elif self.refuses_writes and not refusal:
            _log.info("Redis takes writes again")
            self._refilled_at = time.monotonic() + _REFILL_S
        self.refuses_writes = bool(refusal)

    def _note_outage(self, error: RedisDownError) -> None:
        if not self._outage_logged:
            _log.warning("Redis is down, so this replica routes alone: %s", error)
        self.up, self._outage_logged = False, True

    def _note_answer(self, epoch: bytes) -> None:
        emptied = self._epoch not in (None, epoch)
        if emptied:
            self.losses += 1
            _log.warning("Redis was emptied or restarted; the replicas are refilling it")
        if self._outage_logged:
            _log.info("Redis is up")
        if emptied or self._outage_logged:
            self._refilled_at = time.monotonic() + _REFILL_S
        self.up, self._outage_logged, self._epoch = True, False, epoch


def _milliseconds(ttl_s: float) -> int:
    return max(int(ttl_s * 1000), 1)


def _record_name(key: str) -> bytes:
    return (_RESPONSE_PREFIX + key).encode(errors="surrogatepass")


@contextlib.asynccontextmanager
async def _deadline(timeout_s: float = _TIMEOUT_S) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except (RedisError, OSError) as error:
        raise RedisDownError(str(error) or f"no answer in {timeout_s:g} s") from None


def _connection_pool(url: str) -> BlockingConnectionPool:
    """Raises SetupError with a message of our own, since the library's can quote a malformed password."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError("the password ends the host early")
        pool: BlockingConnectionPool = BlockingConnectionPool.from_url(
            url,
            password=os.environ.get("REDISCLI_AUTH") or None,  # as for redis-cli, the URL's own beats it
            max_connections=_MAX_CONNECTIONS,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
        pool.connection_class(**pool.connection_kwargs)  # opens nothing, but refuses unknown options
    except (ValueError, TypeError, RedisError):
        raise SetupError(
            "redis must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], the same with rediss://, or "
            "unix://PATH, with known options only and a percent-encoded password"
        ) from None
    return pool
