"""Connections to SQLite or PostgreSQL, the threads that use them, and migrations."""

import asyncio
import contextlib
import hashlib
import os
import queue
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.storage.rows import DatabaseError

_Result = TypeVar("_Result")

_MIGRATION_LOCK = 0x7761726D  # any number that other programs on the server are unlikely to use
# Without these, a server that has vanished holds a thread for a quarter of an hour.
_POSTGRES_DEFAULTS = {
    "application_name": "warmroute",
    "client_encoding": "utf8",  # or a server made in the C locale would give bytes for text
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}
# Errors that waiting will not mend: a wrong password, a missing database, a damaged file.
_LASTING_REFUSAL = re.compile(
    r"authentication failed|no password supplied|does not exist|already exists|pg_hba|permission denied"
    r"|invalid connection option|invalid \w+ value|unable to open|not a database|readonly|malformed"
)


class Database:
    """`location` is a SQLite file's path or a postgresql:// URL. Nothing connects before the first call."""

    def __init__(self, location: str) -> None:
        self.engine = _postgres_engine(location) if "://" in location else _sqlite_engine(location)
        self._threads: list[DatabaseThread] = []

    @property
    def unwritten_folder(self) -> Path:
        """Where a router that stops saves the usage that it could not write, for the next one to start."""
        url = self.engine.url
        if url.get_backend_name() == "sqlite":
            return Path(f"{url.database}-unwritten")
        name = hashlib.sha256(f"{url.host}:{url.port}/{url.database}".encode()).hexdigest()[:16]
        state_folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return Path(state_folder, "warmroute", f"{name}-unwritten")

    def new_thread(self) -> "DatabaseThread":
        self._threads.append(DatabaseThread(self.engine))
        return self._threads[-1]

    def close(self) -> None:
        for thread in self._threads:
            thread.close()
        self.engine.dispose()


class DatabaseThread:
    """A thread that runs transactions in order. Unlike ThreadPoolExecutor's, it never delays the exit."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[Connection], Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="database", daemon=True).start()

    async def run(self, work: Callable[[Connection], _Result]) -> _Result:
        """Cancelling it drops work that has not begun. Work that has begun may still be committed."""
        future: Future[_Result] = Future()
        self._calls.put((future, work))
        return await asyncio.wrap_future(future)

    async def run_for_request(
        self, work: Callable[[Connection], _Result], timeout_s: float, hint: str = ""
    ) -> _Result:
        """As `run`, but a failure becomes the caller's 503. `hint` ends the message of a time-out."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self.run(work)
        except TimeoutError:
            message = f"The database did not answer in {timeout_s:g} s.{hint}"
        except DatabaseError as error:
            message = f"The database failed: {error}"
        raise RequestError(message, Fault.UNAVAILABLE)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            if call[0].set_running_or_notify_cancel():
                self._transact(*call)
            del call  # or a big report would stay in memory until the next call

    def _transact(self, future: Future[Any], work: Callable[[Connection], Any]) -> None:
        try:
            with self._engine.begin() as connection:
                result = work(connection)
        except SQLAlchemyError as error:
            # The driver's own error is used, since SQLAlchemy's quotes the statement.
            cause = error.orig if isinstance(error, DBAPIError) else error
            future.set_exception(DatabaseError(str(cause).strip().partition("\n")[0]))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def migrate(connection: Connection) -> None:
    """Brings the tables up to date, whole or not at all. Routers that start together take turns."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", f"{__package__}:migrations")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise SetupError(f"the database belongs to a newer release or to another program: {error}") from None


def is_lasting(error: DatabaseError) -> bool:
    return _LASTING_REFUSAL.search(str(error)) is not None


def _sqlite_engine(path: str) -> Engine:
    file = Path(path).expanduser().absolute()
    with contextlib.suppress(OSError):  # it exists, or the first connection says why it cannot
        file.touch(mode=0o600, exist_ok=False)  # SQLite gives its journal the same mode
    # Each size of a batch is another statement, of up to 100 kB once prepared. The default keeps 128.
    options = {"timeout": 3, "cached_statements": 16}
    engine = create_engine(URL.create("sqlite", database=str(file)), connect_args=options)

    @event.listens_for(engine, "connect")
    def let_readers_run_beside_a_writer(connection: Any, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")

    return engine


def _postgres_engine(location: str) -> Engine:
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        url = None
    # An @ in the host is the rest of a password, which the driver's errors would show.
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or "@" in (url.host or ""):
        raise SetupError(
            "database must be a file's path or postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "with the password percent-encoded"
        )
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    # A pooler such as PgBouncer keeps neither a prepared statement nor a setting beyond one transaction.
    engine = create_engine(url, pool_pre_ping=True, connect_args={"prepare_threshold": None})

    @event.listens_for(engine, "begin")
    def limit_locks(connection: Connection) -> None:
        # A router that freezes in mid-write must not keep the others from revoking a key.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")

    return engine
