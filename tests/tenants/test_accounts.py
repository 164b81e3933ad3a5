"""Routers' accounts on real SQLite and PostgreSQL, without HTTP. Each test steps them by hand."""

import asyncio
import csv
import io
import json
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations, product
from subprocess import run
from sys import executable

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.cluster import free_port
from tests.support.postgres import PASSWORD
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.gateway.record import Record
from warmroute.routing.misses import Cause
from warmroute.settings import ModelSettings, Price, ServerSettings, Settings, TenantSettings
from warmroute.storage.rows import MISS_CAUSES, Caller, DatabaseError, UsageGroup
from warmroute.storage.schema import METADATA
from warmroute.storage.usage import write_batch
from warmroute.tenants.access import Access, Tenant
from warmroute.tenants.accounts import Accounts
from warmroute.tenants.billing import Bill, RequestedWork
from warmroute.tenants.budgets import Budgets, reset_time
from warmroute.tenants.ledger import Ledger
from warmroute.tenants.quotas import Quotas
from warmroute.tenants.registry import Registry
from warmroute.tenants.reports import Reports, parse_query

PRICE = Price(input=2e6, cached=0.5e6, output=10e6)  # so that a token costs 2, 0.5 and 10


class Replica:
    def __init__(self, location):
        self.settings = Settings(
            server=ServerSettings(database=location, admin_key="root"),
            models=[ModelSettings(model="m", price=PRICE)],
            tenants=[TenantSettings(name="filed", keys=["filed-key"])],
        )
        self.quotas = Quotas(self.settings)
        self.accounts = Accounts(location, self.settings, self.quotas)
        self.access = Access(self.settings, self.accounts.keyring)
        self.registry, self.reports = Registry(self.accounts, self.access), Reports(self.accounts)

    async def key(self, tenant="red", name="laptop", **limits):
        await self.registry.put_tenant(tenant, limits, Caller())
        return await self.registry.create_key({"tenant": tenant, "name": name}, Caller())

    def holder(self, key):
        return self.access.tenant({"X-Api-Key": key})

    async def refusal(self, key):
        with pytest.raises(RequestError) as refusal:
            await self.serve(key)
        return refusal.value

    async def open(self, key, prompt_tokens=10, **fields):
        tenant, record = self.holder(key), Record(id="", route="", started_unix_s=0, model="m", **fields)
        bill = Bill(tenant, record, self.quotas.open(tenant, time.monotonic()), self.accounts, lambda: None)
        await bill.charge(RequestedWork(PRICE, prompt_tokens))
        return bill

    async def serve(self, key, prompt_tokens=10, **fields):
        (await self.open(key, prompt_tokens, charged_prompt_tokens=prompt_tokens, **fields)).settle()

    async def usage(self, **parameters):
        return json.loads(await self.reports.usage(parameters, None))

    async def execute(self, statement):
        await self.accounts.database.new_thread().run(
            lambda connection: connection.exec_driver_sql(statement).close()
        )


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "our accounts? 100%.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def replica():
    replicas = []

    async def start(location):
        replicas.append(Replica(location))
        await replicas[-1].accounts.read()
        return replicas[-1]

    yield start
    for each in replicas:
        await each.accounts.close()


async def test_the_migrations_make_the_tables_that_the_code_uses(replica, location):
    thread = (await replica(location)).accounts.database.new_thread()
    assert (
        await thread.run(
            lambda connection: compare_metadata(MigrationContext.configure(connection), METADATA)
        )
        == []
    )
    assert set(Cause) <= set(MISS_CAUSES)


async def test_a_key_works_on_every_replica_until_it_expires_or_is_revoked(replica, location):
    one, other = await replica(location), await replica(location)
    first, second = await one.key(priority="high", models=["m"]), await one.key(priority="high", models=["m"])
    assert (await other.refusal(first["key"])).fault is Fault.UNAUTHENTICATED
    await other.accounts.read()
    holder = other.holder(first["key"])
    assert (holder.name, holder.key_id, holder.priority, holder.may_use("x")) == (
        "red",
        first["id"],
        0,
        False,
    )

    await other.registry.revoke_key(first["id"], Caller("10.0.0.1", "admin"))
    await other.registry.change_key(second["id"], {"expires_at": "2020-01-01T02:00:00+02:00"}, Caller())
    await one.accounts.read()
    assert (
        "revoked" in (await one.refusal(first["key"])).message
        and "expired" in (await one.refusal(second["key"])).message
    )
    await one.registry.change_key(second["id"], {"expires_at": None}, Caller())
    await one.serve(second["key"])
    with pytest.raises(RequestError, match="final"):
        await one.registry.change_key(first["id"], {"expires_at": None}, Caller())

    await one.registry.delete_tenant("red", Caller())
    await one.registry.put_tenant("red", {}, Caller())
    assert "revoked" in (await one.refusal(second["key"])).message
    trail = await one.registry.audit(1000, 5)
    actions = ["tenant.put", "tenant.delete", "key.expire", "key.expire", "key.revoke"]
    assert [entry["action"] for entry in trail] == actions
    assert (trail[3]["details"]["expires_at"], trail[4]["address"]) == (
        "2020-01-01T00:00:00Z",
        "10.0.0.1",
    )


async def test_replicas_that_patch_a_tenant_at_once_keep_each_others_changes(replica, location):
    one, other = await replica(location), await replica(location)
    await one.registry.create_tenant({"name": "red", "budget": 5, "max_concurrency": 2}, Caller())
    for name in ("red", "filed"):
        with pytest.raises(RequestError, match="has this name already"):
            await other.registry.create_tenant({"name": name}, Caller())
    await asyncio.gather(
        one.registry.patch_tenant("red", {"priority": "low"}, Caller()),
        other.registry.patch_tenant("red", {"tokens-per-minute": 7}, Caller()),
    )
    wanted = {"budget": None, "max_concurrency": 2, "priority": "low", "tokens_per_minute": 7}
    assert (await one.registry.patch_tenant("red", {"budget": None}, Caller())).items() >= wanted.items()
    key = await one.key(priority="low", tokens_per_minute=7)
    await one.registry.delete_tenant("red", Caller())
    with pytest.raises(RequestError, match="no tenant 'red'"):
        await other.registry.patch_tenant("red", {}, Caller())
    deleted, _, replaced, patched = [entry["details"] for entry in await one.registry.audit(1000, 4)]
    assert patched == {"budget": None, "before": {"budget": 5}}
    assert (replaced["max_concurrency"], replaced["before"]) == (None, {"max_concurrency": 2})
    assert deleted == {"revoked_keys": [key["id"]]}


async def test_only_digests_are_stored_also_of_keys_that_an_operator_brings(replica, location):
    one = await replica(location)
    made = await one.key(keys=["brought-1", "brought-2"])
    await one.registry.put_tenant("red", {"keys": ["brought-2"]}, Caller())
    await one.registry.put_tenant("red", {"max-concurrency": 3}, Caller())
    assert one.holder("brought-2").name == one.holder(made["key"]).name == "red"
    assert "revoked" in (await one.refusal("brought-1")).message
    for name, key in (("red", "brought-1"), ("blue", "brought-2"), ("blue", "filed-key"), ("blue", "root")):
        with pytest.raises(RequestError, match="One of the keys"):
            await one.registry.put_tenant(name, {"keys": [key]}, Caller())
    assert [tenant["name"] for tenant in await one.registry.tenants()] == ["filed", "red"]

    def dump(connection):
        return repr([connection.execute(table.select()).all() for table in METADATA.tables.values()])

    stored = await one.accounts.database.new_thread().run(dump)
    assert made["id"] in stored and made["key"] not in stored and "brought" not in stored


async def test_the_files_tenants_live_beside_the_stored_ones(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    limited = await one.key(requests_per_minute=1)
    extra = await one.registry.create_key({"tenant": "filed"}, Caller())
    assert one.holder(extra["key"]).salt(None) == one.holder("filed-key").salt(None)
    with pytest.raises(RequestError, match="settings"):
        await one.registry.put_tenant("filed", {}, Caller())
    await one.serve(limited["key"])
    one.accounts.reconfigure(Settings(server=one.settings.server, models=[]))
    assert (await one.refusal(limited["key"])).fault is Fault.RATE_LIMITED
    assert "no longer exists" in (await one.refusal(extra["key"])).message


async def test_bad_changes_are_refused_and_leave_nothing(replica, tmp_path):
    registry = (await replica(str(tmp_path / "db"))).registry
    tenants = [("a b", {}), ("a\n", {}), ("..", {}), ("a", {"name": "b"}), ("a", {"budgets": 1})]
    tenants += [("a", {"budget": -1}), ("a", {"budget_period": "week"}), ("a", {"keys": ["a b"]})]
    tenants += [("a", {"requests_per_minute": 10**400})]
    keys = [{"name": "x" * 201}, {"name": "a\0"}, {"tenant": "nobody"}, {"tenant": 1}, {"expires": 1}]
    keys += [{"expires_at": when} for when in ("soon", 1.9e12, -1, True, "0001-01-01T00:00+23:00")]
    changes = [partial(registry.put_tenant, *change) for change in tenants]
    changes += [partial(registry.create_key, {"tenant": "filed"} | change) for change in keys]
    changes += [partial(registry.revoke_key, key_id) for key_id in ("key_" + "0" * 16, "\0")]
    for change in [*changes, partial(registry.delete_tenant, "nobody")]:
        with pytest.raises(RequestError) as refusal:
            await change(Caller())
        assert refusal.value.fault in (Fault.INVALID, Fault.NOT_FOUND)
    assert await registry.audit(1000, 100) == []


async def test_the_ledger_sums_and_prices_what_was_served(replica, location):
    one, other = await replica(location), await replica(location)
    key = await one.key(name="Zoë’s laptop")
    await other.accounts.read()
    missed = {"new": 10, "changed": 20, "evicted": 6, "busy": 4}
    await one.serve(key["key"], 100, cached_tokens=60, completion_tokens=5, missed_tokens=missed)
    await other.serve(key["key"], 50, outcome="hung_up", predicted_cached_tokens=40)
    await other.serve(key["key"], 999, outcome="worker_failed")
    (await other.open(key["key"], 999, outcome="hung_up")).settle()  # in the queue
    await other.serve("filed-key", 1)
    await other.accounts.write()
    filed, red = await one.usage()
    assert {name: value for name, value in red.items() if value} == {
        "tenant": "red", "requests": 2, "prompt_tokens": 150, "cached_tokens": 100, "completion_tokens": 5,
        "cost": 200, "client_miss_cost": 30, "fleet_miss_cost": 15,
    } | {f"missed_{cause}_tokens": tokens for cause, tokens in missed.items()}  # fmt: skip
    today = time.strftime("%Y-%m-%d", time.gmtime())
    detailed = await one.usage(group_by="tenant,key,model,day", to=today, **{"from": today})
    assert detailed[1] == red | {"key": "Zoë’s laptop", "key_id": key["id"], "model": "m", "day": today}
    assert (filed["cost"], detailed[0]["key"]) == (2, "from the settings")
    assert await one.usage(to="2020-01-01") == await one.usage(tenant="' OR ''='") == []
    assert json.loads(await one.reports.usage({"tenant": "filed"}, one.holder(key["key"]))) == [red]


async def test_every_grouping_agrees_with_plain_sums_across_months_and_batches(replica, location):
    one = await replica(location)
    assert await one.usage(group_by="key") == []
    days = ("2029-11-30", "2029-12-01", "2029-12-31", "2030-01-01", "2030-01-02", "2030-03-01")
    groups = [UsageGroup(*each) for each in product(days, "ab", map(str, range(9)), "mn")]
    for _ in range(2):  # more rows than one statement writes, and than one piece of a report holds
        for tokens, group in enumerate(groups):
            one.accounts.ledger.add(group, PRICE if group.model == "m" else Price(), tokens, 0, 0, {})
        await one.accounts.write()
    choices = [
        names for count in range(1, 5) for names in combinations(("tenant", "key_id", "model", "day"), count)
    ]
    for names, bounds in product(choices, ({}, {"from": "2029-12-31", "to": "2030-01-01"}, {"key_id": "3"})):
        totals, costs = Counter(), Counter()
        for tokens, group in enumerate(groups):
            is_in_period = bounds.get("from", "") <= group.day <= bounds.get("to", "9")
            if is_in_period and group.key_id == bounds.get("key_id", group.key_id):
                cells = tuple(getattr(group, name) for name in names)
                totals[cells] += 2 * tokens
                costs[cells] += 4 * tokens * (group.model == "m")  # the other has no price
        rows = await one.usage(group_by=",".join(names).replace("key_id", "key"), **bounds)
        found = [(tuple(row[name] for name in names), row["prompt_tokens"], row["cost"]) for row in rows]
        assert found == [(cells, totals[cells], costs[cells]) for cells in sorted(totals)]
    assert await one.usage(group_by="key", to="2020-01-01") == []


async def test_csv_cells_stay_text(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    names = {"=1+1": "'=1+1", " @x": "' @x", "a;+b": "a;'+b", 'é, "b"': 'é, "b"', "a-b": "a-b"}
    for name in names:
        await one.serve((await one.key("-red", name))["key"])
    report = await one.reports.usage({"group_by": "tenant,key", "format": "csv"}, None)
    cells = {(row["tenant"], row["key"], row["cost"]) for row in csv.DictReader(io.StringIO(report.decode()))}
    assert cells == {("'-red", cell, "20.0") for cell in names.values()}


@pytest.mark.parametrize(
    "parameters",
    [
        {"group_by": "tenant; DROP TABLE audit"},
        {"from": "last week"},
        {"from": "2030-02-30"},
        {"from": "2030-02-02", "to": "2030-02-01"},
        {"format": "xml"},
        {"tenant": "\0"},
        {"groupby": "day"},
    ],
)
def test_a_bad_report_is_refused(parameters):
    with pytest.raises(RequestError):
        parse_query(parameters)


async def test_a_batch_whose_answer_was_lost_is_counted_once(replica, location):
    one = await replica(location)
    await one.serve("filed-key")
    await one.accounts.database.new_thread().run(partial(write_batch, batch=one.accounts.ledger.next_batch()))
    await one.serve("filed-key")
    await asyncio.gather(one.accounts.write(), one.accounts.write())
    assert [(row["requests"], row["cost"]) for row in await one.usage()] == [(2, 40)]


async def test_a_budget_holds_across_replicas_and_restarts(replica, location, monkeypatch):
    monkeypatch.setattr("warmroute.tenants.billing._LONGEST_WAIT_S", 0)
    one, other = await replica(location), await replica(location)
    key = (await one.key(budget=100, budget_period="day"))["key"]
    await other.accounts.read()
    await one.serve(key, 30)
    await one.accounts.write()
    await other.serve(key, 10)
    await other.accounts.read()  # the other's 60, and its own 20 that are not written yet
    still_open = await other.open(key, 10, charged_prompt_tokens=10, cached_tokens=10)
    assert (await other.refusal(key)).fault is Fault.RATE_LIMITED
    still_open.settle()
    await other.serve(key, 10)
    refusal = await other.refusal(key)
    assert refusal.fault is Fault.BUDGET_SPENT and "budget of 100 for this day" in refusal.message
    await other.accounts.write()
    restarted = await replica(location)
    assert (await restarted.refusal(key)).fault is Fault.BUDGET_SPENT
    assert (await restarted.registry.put_tenant("red", {"budget": 200}, Caller()))["spent"] == 105
    await restarted.serve(key)


@pytest.mark.parametrize(
    ("period", "day", "reset"),
    [
        ("day", "2028-02-28", "2028-02-29"),
        ("month", "2027-02-01", "2027-03-01"),
        ("month", "2027-12-31", "2028-01-01"),
    ],
)
def test_a_budget_resets_when_it_says(period, day, reset):
    budgets, red = Budgets(), Tenant(name="red")
    budgets.knows_spending = True
    budgets.reconfigure([TenantSettings(name="red", keys=[], budget=1, budget_period=period)])
    for _ in range(10):
        budgets.spend("red", 0.1, day)
    budgets.forget_before(day)
    with pytest.raises(RequestError, match=f"resets at {reset}T00:00:00Z"):
        budgets.check(red, day)
    assert reset_time(period, day).startswith(reset)
    budgets.check(red, reset)


async def test_a_reply_that_is_cut_short_is_billed_with_the_predicted_cache_hit(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    await one.serve("filed-key", 100, predicted_cached_tokens=96)  # interrupted, and so without usage
    assert [row["cached_tokens"] for row in await one.usage()] == [96]


def test_unknown_spending_is_not_taken_for_none():
    budgets = Budgets()
    budgets.reconfigure([TenantSettings(name="red", keys=[], budget=1)])
    budgets.check(Tenant(name="blue"), "2030-01-01")
    with pytest.raises(RequestError) as refusal:
        budgets.check(Tenant(name="red"), "2030-01-01")
    assert refusal.value.fault is Fault.UNAVAILABLE


def test_the_buffer_is_bounded(monkeypatch):
    monkeypatch.setattr("warmroute.tenants.ledger._MOST_GROUPS", 2)
    ledger = Ledger(Settings(server=ServerSettings(), models=[]))
    for key_id in "abcab":
        ledger.add(UsageGroup("2030-01-01", "red", key_id, "m"), PRICE, 10**30, 0, 0, {})
    assert (ledger.unwritten_requests, ledger.dropped_requests) == (4, 1)
    with pytest.raises(RequestError, match="cannot record"):
        ledger.check_room()
    assert all(sums[1] < 2**40 for sums in ledger.next_batch().usage.values())


async def test_keys_work_and_usage_waits_while_postgres_is_down_or_frozen(replica, postgres):
    one = await replica(postgres.new_database())
    key = await one.key()
    postgres.stop()
    try:
        await one.serve(key["key"])
        for step in (one.accounts.read, one.accounts.write):
            with pytest.raises(DatabaseError):
                await step()
        with pytest.raises(RequestError) as refusal:
            await one.registry.revoke_key(key["id"], Caller())
        assert refusal.value.fault is Fault.UNAVAILABLE and PASSWORD not in refusal.value.message
        assert [each.id for each in await one.registry.keys(None)] == [key["id"]]
        late = Replica(one.settings.server.database)
        await late.accounts.start()
        await late.serve("filed-key")
        assert late.accounts.problem and (await late.refusal(key["key"])).fault is Fault.UNAVAILABLE
    finally:
        postgres.start()
    while late.accounts.problem:
        await asyncio.sleep(0.05)
    await late.serve(key["key"])
    await late.accounts.close()
    with postgres.frozen():
        await one.serve(key["key"])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(one.accounts.write(), 0.2)
    assert [row["requests"] for row in await one.usage()] == [1, 3]


async def test_usage_waits_while_sqlite_is_full(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    engine = one.accounts.database.engine
    await one.execute("PRAGMA max_page_count = 1")
    assert engine.pool.checkedin() == 1  # the limit holds for one connection
    for number in range(300):
        one.accounts.ledger.add(UsageGroup("2030-01-01", "red", str(number), "m"), PRICE, 1, 0, 0, {})
    with pytest.raises(DatabaseError, match="full"):
        await one.accounts.write()
    await one.accounts.read()
    await one.serve("filed-key")
    with pytest.raises(RequestError, match="full"):
        await one.usage()
    await one.execute("PRAGMA max_page_count = 100000")
    assert [row["requests"] for row in await one.usage()] == [1, 300]


async def test_no_report_is_made_while_another_replicas_usage_waits(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    one.accounts.take_in("peer", {}, is_usage_stuck=True)
    with pytest.raises(RequestError, match="another replica"):
        await one.usage()
    one.accounts.forget("peer")
    assert await one.usage() == []


async def test_usage_that_waits_survives_a_stop(replica, location, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    healthy, stopped, doomed = await replica(location), Replica(location), Replica(location)
    key = (await healthy.key(budget=40))["key"]
    for each in (stopped, doomed):
        await each.accounts.read()
    await healthy.execute("ALTER TABLE writers RENAME TO hidden")
    for each in (stopped, stopped, doomed):
        await each.serve(key)
        with pytest.raises(DatabaseError):
            await each.accounts.write()
    folder = doomed.accounts.database.unwritten_folder
    folder.parent.mkdir(exist_ok=True)
    folder.touch()
    with pytest.raises(SetupError, match="usage of 1 requests is lost"):
        await doomed.accounts.close()
    folder.unlink()
    await stopped.accounts.close()
    await healthy.execute("ALTER TABLE hidden RENAME TO writers")
    for heir in [Replica(location), Replica(location)]:
        await heir.accounts.start()
        assert (await heir.refusal(key)).fault is Fault.BUDGET_SPENT
        await heir.accounts.close()
    assert [(row["requests"], row["cost"]) for row in await healthy.usage()] == [(2, 40)]
    assert not list(folder.iterdir())


async def test_routers_share_a_pooler_in_transaction_mode(postgres):
    with postgres.pooled(postgres.new_database()) as url:
        replicas = [Replica(url), Replica(f"{url}?prepare_threshold=0")]
        for each in replicas * 10:
            await each.accounts.read()
            await each.serve((await each.key())["key"])
            await each.accounts.write()
        assert [row["requests"] for row in await each.usage()] == [20]
        show = "SHOW idle_in_transaction_session_timeout"
        thread = each.accounts.database.new_thread()
        assert await thread.run(lambda connection: connection.exec_driver_sql(show).scalar()) == "10s"
        with psycopg.connect(url, client_encoding="utf8") as stranger:
            assert stranger.execute(show).fetchone() == ("0",)
        for each in replicas:
            await each.accounts.close()


async def test_a_restored_backup_replaces_the_copy_in_memory(replica, tmp_path):
    one = await replica(str(tmp_path / "db"))
    kept = await one.key()
    with sqlite3.connect(tmp_path / "db") as live, sqlite3.connect(":memory:") as backup:
        live.backup(backup)
        later = await one.key()
        backup.backup(live)
    await one.accounts.read()
    await one.serve(kept["key"])
    assert (await one.refusal(later["key"])).fault is Fault.UNAUTHENTICATED


def test_routers_that_start_together_migrate_once(location):
    program = (
        "import sys; from warmroute.storage.database import *\n"
        "with Database(sys.argv[1]).engine.begin() as connection: migrate(connection)"
    )
    with ThreadPoolExecutor() as pool:
        results = pool.map(partial(run, capture_output=True), [[executable, "-c", program, location]] * 2)
    assert [result.stderr for result in results] == [b"", b""]


async def test_a_database_that_can_never_work_is_refused_at_the_start(replica, postgres, tmp_path):
    (tmp_path / "notes").write_text("Not a database. " * 20)
    newer = await replica(str(tmp_path / "newer"))
    await newer.execute("UPDATE alembic_version SET version_num = '9999'")
    causes = {
        str(tmp_path / "notes"): "not a database",
        str(tmp_path / "no" / "folder"): "unable to open",
        str(tmp_path / "newer"): "newer release",
        postgres.url("nothing"): "does not exist",
        postgres.url("postgres").replace(PASSWORD, f"{PASSWORD}2"): "authentication failed",
        f"mysql://me:{PASSWORD}@127.0.0.1:{free_port()}/x": "postgresql://",
        f"postgresql://me:{PASSWORD}@127.0.0.1:port/x": "postgresql://",
    }
    for location, cause in causes.items():
        with pytest.raises(SetupError, match=cause) as refusal:
            await Replica(location).accounts.start()
        assert PASSWORD not in str(refusal.value) and "\n" not in str(refusal.value)
