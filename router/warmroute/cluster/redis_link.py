"""The one module that speaks to Redis: the keys, the commands, and whether it answers."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from warmroute.errors import SetupError

_log = logging.getLogger(__name__)

_PREFIX = "warmroute:v1:"
_EPOCH_KEY = _PREFIX + "epoch"  # a random value; another one means that the data was lost
_REPORTS_KEY = _PREFIX + "reports"
_WORKERS_KEY = _PREFIX + "workers"
_RESPONSE_PREFIX = _PREFIX + "response:"

_TIMEOUT_S = 2.0
_MAX_CONNECTIONS = 32
_KEPT_REPORTS = 1024
_READ_BLOCK_MS = 1000
_ABANDONED_AFTER_MS = 600_000  # what no replica has touched for this long is dropped
_REFILL_S = 2.0  # how long the replicas get to write back what Redis lost or missed


class RedisDownError(Exception):
    """Redis failed or was too slow. The message never holds the URL."""


class RedisLink:
    def __init__(self, url: str) -> None:
        self.up = False
        self.losses = 0
        self._pool = _connection_pool(url)
        self._redis: Any = Redis(connection_pool=self._pool)
        self._epoch: bytes | None = None
        self._refilled_at = 0.0
        self._outage_logged = False

    async def close(self) -> None:
        with contextlib.suppress(RedisDownError):
            async with _deadline():
                await self._pool.disconnect()

    async def probe(self) -> None:
        """Sets `up`, and adds to `losses` if Redis has been emptied since the last probe."""
        commands = self._redis.pipeline(transaction=True)
        commands.set(_EPOCH_KEY, secrets.token_hex(8), nx=True).get(_EPOCH_KEY)
        for key in (_EPOCH_KEY, _REPORTS_KEY, _WORKERS_KEY):
            commands.pexpire(key, _ABANDONED_AFTER_MS)
        try:
            async with _deadline():
                epoch = (await commands.execute())[1]
        except RedisDownError as error:
            self._note_outage(error)
        else:
            self._note_answer(epoch)

    async def append_report(self, sender: str, report: bytes) -> None:
        async with _deadline():
            await self._redis.xadd(_REPORTS_KEY, {sender: report}, maxlen=_KEPT_REPORTS)

    async def last_report_id(self) -> bytes:
        async with _deadline():
            entries = await self._redis.xrevrange(_REPORTS_KEY, count=1)
        return entries[0][0] if entries else b"0-0"

    async def reports_after(self, report_id: bytes) -> list[tuple[bytes, str, bytes]]:
        """Waits a while for (id, sender, report)."""
        async with _deadline(_TIMEOUT_S + _READ_BLOCK_MS / 1000):
            streams = await self._redis.xread({_REPORTS_KEY: report_id}, count=256, block=_READ_BLOCK_MS)
        return [
            (entry_id, sender.decode(errors="replace"), report)
            for _, entries in streams or ()
            for entry_id, fields in entries
            for sender, report in fields.items()
        ]

    async def worker_changes(self) -> dict[bytes, bytes]:
        async with _deadline():
            return dict(await self._redis.hgetall(_WORKERS_KEY))

    async def write_worker_changes(self, changes: Mapping[bytes, bytes], dropped: Sequence[bytes]) -> None:
        commands = self._redis.pipeline(transaction=False)
        if changes:
            commands.hset(_WORKERS_KEY, mapping=changes).pexpire(_WORKERS_KEY, _ABANDONED_AFTER_MS)
        if dropped:
            commands.hdel(_WORKERS_KEY, *dropped)
        async with _deadline():
            await commands.execute()

    async def write_record(self, key: str, record: bytes, ttl_s: float) -> None:
        async with _deadline():
            await self._redis.set(_record_name(key), record, px=max(int(ttl_s * 1000), 1))

    async def read_record(self, key: str) -> bytes | None:
        record: bytes | None = await self._on_record("GET", key)
        return record

    async def delete_record(self, key: str) -> bool:
        return bool(await self._on_record("DEL", key))

    async def _on_record(self, command: str, key: str) -> Any:
        commands = self._redis.pipeline(transaction=False)
        async with _deadline():
            result, epoch = (
                await commands.execute_command(command, _record_name(key)).get(_EPOCH_KEY).execute()
            )
        if not result and (epoch != self._epoch or time.monotonic() < self._refilled_at):
            raise RedisDownError("it is being refilled")
        return result

    def _note_outage(self, error: RedisDownError) -> None:
        if not self._outage_logged:
            _log.warning("Redis is down, so this replica routes alone: %s", error)
        self.up, self._outage_logged = False, True

    def _note_answer(self, epoch: bytes) -> None:
        emptied = self._epoch not in (None, epoch)
        if emptied:
            self.losses += 1
            _log.warning("Redis has lost its data; the replicas are refilling it")
        if self._outage_logged:
            _log.info("Redis is up")
        if emptied or self._outage_logged:
            self._refilled_at = time.monotonic() + _REFILL_S
        self.up, self._outage_logged, self._epoch = True, False, epoch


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
    """The library's own errors can quote a piece of a malformed password, so none is passed on."""
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
            raise ValueError("the password ends the host early")
        pool: BlockingConnectionPool = BlockingConnectionPool.from_url(
            url, max_connections=_MAX_CONNECTIONS, retry=Retry(NoBackoff(), 0), protocol=2
        )
        pool.connection_class(**pool.connection_kwargs)  # opens nothing, but refuses unknown options
    except (ValueError, TypeError, RedisError):
        raise SetupError(
            "redis must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], the same with rediss://, or "
            "unix://PATH, with known options only and a percent-encoded password"
        ) from None
    return pool
