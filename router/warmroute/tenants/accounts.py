"""Keeps this process's keys, budgets and ledger in step with the database. No request waits for it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import msgspec

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.settings import Settings
from warmroute.storage import unwritten
from warmroute.storage.accounts import read_changes, revoke_earlier_keys
from warmroute.storage.database import Database, is_lasting, migrate
from warmroute.storage.rows import AuditEntry, DatabaseError
from warmroute.storage.schema import next_revision
from warmroute.storage.usage import write_batch
from warmroute.tenants.budgets import Budgets, day_of
from warmroute.tenants.keyring import KeyRing
from warmroute.tenants.ledger import Ledger
from warmroute.tenants.quotas import Quotas

_log = logging.getLogger(__name__)

_INTERVAL_S = 0.5
# How long the database is waited for at the start and at the end, and before a silent one counts as down.
_TIMEOUT_S = 5.0
_REQUEST_TIMEOUT_S = 2.0


class Accounts:
    def __init__(self, location: str, settings: Settings, quotas: Quotas) -> None:
        self.database = Database(location)
        self.keyring = KeyRing(settings)
        self.budgets = Budgets()
        self.ledger = Ledger(settings)
        # Two threads, so that revocations still arrive while writes wait for a lock or a full disk.
        self._reader, self._writer = self.database.new_thread(), self.database.new_thread()
        self._quotas = quotas
        # usage that earlier routers left on disk
        self._saved_batches = unwritten.load(self.database.unwritten_folder)
        self._revision: int | None = None  # None: migrate, and read everything
        # Two steps repeat in the background. Their names complete "the database cannot be ...".
        self._due = {"read": asyncio.Event(), "written": asyncio.Event()}
        self._done_up_to = dict.fromkeys(self._due, 0.0)  # when each step's last success began
        self._problems: dict[str, str] = {}
        self._stuck_peers: dict[str, bool] = {}  # whether each other replica's usage waits
        self._tasks: list[asyncio.Task[None]] = []
        self.reconfigure(settings)

    @property
    def problem(self) -> str | None:
        """Why the database counts as down."""
        return next(iter(self._problems.values()), None)

    @property
    def is_usage_stuck(self) -> bool:
        return "written" in self._problems

    def take_in(self, peer: str, held_costs: Mapping[str, float], *, is_usage_stuck: bool) -> None:
        self.budgets.take_in(peer, held_costs)
        self._stuck_peers[peer] = is_usage_stuck

    def forget(self, peer: str) -> None:
        self.budgets.forget(peer)
        self._stuck_peers.pop(peer, None)

    async def start(self) -> None:
        """Refuses a database that can never work. One that is down is waited for in the background."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await self.read()
                if self._saved_batches:
                    await self.write()
                    await self.read()
        except TimeoutError:
            self._note_problem("read", "it does not answer")
        except DatabaseError as error:
            if is_lasting(error):
                raise SetupError(f"the database cannot be used: {error}") from None
            self._note_problem("read", str(error))
        self._tasks = [
            asyncio.create_task(self._repeat("read", self.read)),
            asyncio.create_task(self._repeat("written", self._write_periodically)),
        ]

    async def close(self) -> None:
        """Usage that the database does not take is kept on disk. Raises SetupError if that fails too."""
        for task in self._tasks:
            task.cancel()
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await self.write()
        except (DatabaseError, TimeoutError):
            self._save_unwritten()
        finally:
            self.database.close()

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings
        self.keyring.reconfigure(settings)
        self.ledger.reconfigure(settings)
        self._apply_limits()

    def hurry(self, step: str, since_s: float) -> bool:
        """Has a step run now, unless it has run since `since_s` or is failing. Returns whether it is still to
        run.
        """
        is_behind = self._done_up_to[step] < since_s and step not in self._problems
        if is_behind:
            self._due[step].set()
        return is_behind

    async def write_for_report(self) -> None:
        """Refuses a report that would lack requests, ours or another replica's."""
        if any(self._stuck_peers.values()):
            raise RequestError("The database does not take another replica's usage.", Fault.UNAVAILABLE)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await self.write()
                await self._writer.run(next_revision)  # if we cannot write, others' usage waits too
        except (DatabaseError, TimeoutError) as error:
            message = f"The database does not take the latest usage: {str(error) or 'it does not answer'}"
            raise RequestError(message, Fault.UNAVAILABLE) from None

    async def try_briefly(self, step: Callable[[], Awaitable[None]]) -> None:
        """Runs `read` or `write` so that an answer is up to date, but goes on if the database is down."""
        with contextlib.suppress(DatabaseError, TimeoutError):
            async with asyncio.timeout(_REQUEST_TIMEOUT_S):
                await step()

    async def read(self) -> None:
        is_complete = not self._saved_batches
        try:
            if self._revision is None:
                await self._reader.run(migrate)
            day = day_of(time.time())
            changes = await self._reader.run(
                partial(read_changes, known_revision=self._revision, month=day[:7])
            )
        except DatabaseError:
            self._revision = None  # the database that answers next may be another one
            raise
        self._revision = changes.revision
        self.keyring.apply(changes)
        if changes.tenants or changes.keys or changes.is_whole:
            self._apply_limits()
        # The database lacks what our ledger has not sent yet, so add that to its figures.
        unsent = self.ledger.unsent_costs() if changes.spending else {}
        for tenant, period, cost in changes.spending:
            self.budgets.learn(tenant, period, cost + unsent.get((tenant, period), 0.0))
        self.budgets.knows_spending |= is_complete
        self.budgets.forget_before(day)

    async def write(self) -> None:
        """Writes all that the ledger holds now."""
        for path, batches in list(self._saved_batches.items()):
            for saved in batches:
                await self._writer.run(partial(write_batch, batch=saved))
            self._saved_batches.pop(path, None)
            with contextlib.suppress(OSError):  # the next start then writes it again, to no effect
                path.unlink()
        for _ in range(2):  # a batch whose write failed earlier, and then the open one
            if batch := self.ledger.next_batch():
                await self._writer.run(partial(write_batch, batch=batch))
                self.ledger.note_written(batch)
        await self._revoke_replaced()

    async def _revoke_replaced(self) -> None:
        """Revokes a replaced tenant's keys in the database, so that they stay refused after a restart."""
        replaced = self.keyring.replaced_unix_s
        for name, left_unix_s in list(replaced.items()):
            entry = AuditEntry(time.time(), "tenant.replace", name)
            await self._writer.run(partial(revoke_earlier_keys, before_unix_s=left_unix_s, entry=entry))
            await self.read()
            replaced.pop(name, None)

    async def _write_periodically(self) -> None:
        await self.write()
        self.budgets.note_ledger_written()

    def _save_unwritten(self) -> None:
        if not (batches := self.ledger.unwritten_batches):
            return
        what = f"the database is down, so the usage of {self.ledger.unwritten_requests} requests"
        try:
            path = unwritten.save(self.database.unwritten_folder, batches)
        except OSError as error:
            raise SetupError(f"{what} is lost. It cannot be kept on disk either: {error}") from None
        _log.error("%s waits in %s for the next start", what, path)

    def _apply_limits(self) -> None:
        tenants = self.keyring.tenant_settings() + self.keyring.key_limits()
        self._quotas.reconfigure(msgspec.structs.replace(self._settings, tenants=tenants))
        self.budgets.reconfigure(tenants)

    async def _repeat(self, name: str, step: Callable[[], Awaitable[None]]) -> None:
        due = self._due[name]
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S):
                    await due.wait()
            due.clear()
            began_s = time.monotonic()
            alarm = asyncio.get_running_loop().call_later(
                _TIMEOUT_S, self._note_problem, name, "it does not answer"
            )
            try:
                await step()
            except Exception as error:  # whatever it is, revocations must go on arriving
                self._note_problem(name, str(error) or repr(error))
            else:
                self._done_up_to[name] = began_s
                if self._problems.pop(name, None):
                    _log.info("the database can be %s again", name)
            finally:
                alarm.cancel()

    def _note_problem(self, name: str, problem: str) -> None:
        if name not in self._problems:
            _log.error(
                "the database cannot be %s, so known keys go on working and usage waits: %s", name, problem
            )
        self._problems[name] = problem
