"""What does a big database cost a request, and a report? python -m tests.benchmarks.accounts sqlite

10,000 keys of 200 tenants with budgets, each key used on every day of a year. A real router on that
database takes turns with one that has the same keys in its TOML file, before one instant simulated worker.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from itertools import cycle, groupby, islice
from pathlib import Path

import aiohttp
import psutil
from sqlalchemy import text

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.postgres import PostgresServer
from warmroute.storage.database import Database, migrate
from warmroute.storage.rows import SUMS, KeyRow
from warmroute.storage.schema import api_keys, tenants
from warmroute.tenants.access import key_digest

KEYS, TENANTS, CLIENTS, ROUNDS, REQUESTS = 10_000, 200, 8, 3, 400
TOKENS = 54_321
BODY = {"model": "sim", "messages": [{"role": "user", "content": "Read this. " * 100}], "max_tokens": 16}
REPORTS = ("tenant", "day", "tenant,model,day", "key", "tenant,key,model,day")
TODAY = datetime.now(UTC).date()
# Python runs this as the watched router starts. It notes the thread of each statement.
STATEMENT_LOG = """
import threading, sqlalchemy
log = open(__file__ + ".log", "a", buffering=1)
note = lambda *_: log.write(threading.current_thread().name + "\\n")
sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
"""
key_numbers = cycle(range(KEYS))


def fill(location, day_count):
    database = Database(location)
    with database.engine.begin() as connection:
        if connection.dialect.name == "sqlite":  # or each page is written twice. A router turns WAL on again
            connection.exec_driver_sql("PRAGMA journal_mode = OFF").close()
        migrate(connection)
        settings = '{"name": "t%d", "keys": [], "budget": 1e9}'
        connection.execute(
            tenants.insert(),
            [{"name": f"t{n}", "settings": settings % n, "revision": 0} for n in range(TENANTS)],
        )
        keys = [
            KeyRow(f"key_{n:016x}", key_digest(f"k{n}"), f"t{n % TENANTS}", f"user {n}", time.time())
            for n in range(KEYS)
        ]
        connection.execute(api_keys.insert(), [key._asdict() | {"revision": 0} for key in keys])
        all_days = [str(TODAY - timedelta(days=age)) for age in range(day_count, 0, -1)]
        for month, days in groupby(all_days, lambda day: day[:7]):
            with_days = "WITH days (day) AS (VALUES " + ", ".join(f"('{day}')" for day in days) + ")"
            connection.exec_driver_sql(
                f"INSERT INTO key_usage {with_days} SELECT '{month}', id, tenant, 'sim', day"
                f"{f', {TOKENS}' * len(SUMS)} FROM api_keys CROSS JOIN days ORDER BY id"
            )
            connection.exec_driver_sql(
                f"INSERT INTO tenant_usage {with_days} SELECT day, name, 'sim'"
                f"{f', {TOKENS * KEYS // TENANTS}' * len(SUMS)} FROM days CROSS JOIN tenants"
            )
        if connection.dialect.name == "postgresql":  # as its autovacuum would have
            connection.execute(text("ANALYZE"))
    database.engine.dispose()
    return database


async def send(router, count):
    async def client(session, numbers):
        for number in numbers:
            headers = {"x-api-key": f"k{number}"}
            async with session.post(f"{router.url}/v1/chat/completions", json=BODY, headers=headers) as reply:
                assert reply.status == 200, await reply.text()
                await reply.read()

    async with aiohttp.ClientSession() as session:
        numbers = islice(key_numbers, count)
        await asyncio.gather(*(client(session, numbers) for _ in range(CLIENTS)))


def cpu_ms(router):
    """For each request, with the writing of its usage. Each request of a round has another key."""
    process = psutil.Process(router.process.pid)
    before_s = sum(process.cpu_times()[:2])
    asyncio.run(send(router, REQUESTS))
    time.sleep(0.7)
    return (sum(process.cpu_times()[:2]) - before_s) * 1000 / REQUESTS


def admin(router, method, path):
    answer = router.request(method, f"/admin/{path}", None, router.admin_headers)
    assert answer.status == 200, answer.body
    return answer


def time_reports(name, router):
    process = psutil.Process(router.process.pid)
    month = f"from={TODAY - timedelta(days=31)}&to={TODAY - timedelta(days=1)}"
    for groups in REPORTS:
        times_s, before_s = [], sum(process.cpu_times()[:2])
        while len(times_s) < 3 and sum(times_s) < 10:
            started_s = time.monotonic()
            answer = admin(router, "GET", f"usage?group_by={groups}&{month}")
            times_s.append(time.monotonic() - started_s)
        cpu_s = (sum(process.cpu_times()[:2]) - before_s) / len(times_s)
        row_count = answer.body.count(b'"requests"')
        print(
            f"{name}: 31 days by {groups}: {statistics.median(times_s):.3f} s, {cpu_s:.3f} s of the router's "
            f"CPU, {row_count:,} rows, {len(answer.body) / 1e6:.1f} MB",
            flush=True,
        )


def count_statements(name, router, log):
    def watch(what, during):
        before, started_s = len(log.read_text().splitlines()), time.monotonic()
        during()
        threads, elapsed_s = log.read_text().splitlines()[before:], time.monotonic() - started_s
        print(
            f"{name}: {len(threads)} statements in {elapsed_s:.1f} s {what}, "
            f"{len(threads) - threads.count('database')} of them outside the database's threads",
            flush=True,
        )

    watch("when idle", lambda: time.sleep(3))
    watch(f"of {3 * REQUESTS:,} requests", lambda: asyncio.run(send(router, 3 * REQUESTS)))


def count_transactions(database, router):
    def rate(during):
        def committed():
            with database.engine.connect() as connection:
                query = "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()"
                return connection.execute(text(query)).scalar()

        before, started_s = committed(), time.monotonic()
        during()
        return (committed() - before) / (time.monotonic() - started_s)

    idle, busy = rate(lambda: time.sleep(5)), rate(lambda: asyncio.run(send(router, 3 * REQUESTS)))
    print(
        f"PostgreSQL: {idle:.1f} transactions a second when idle, {busy:.1f} during {3 * REQUESTS:,} requests"
    )


def revoke_and_kill(name, router, other):
    delays_s = []
    for number in range(KEYS - 5, KEYS):
        admin(router, "DELETE", f"keys/key_{number:016x}")
        started_s = time.monotonic()
        wait_until(lambda key=f"k{number}": other.get("/v1/models", {"x-api-key": key}).status == 401)
        delays_s.append(time.monotonic() - started_s)
    print(f"{name}: a revocation reached the other replica within {max(delays_s):.2f} s")

    def counted():
        return sum(row["requests"] for row in admin(router, "GET", f"usage?from={TODAY}").json())

    admin(other, "GET", f"usage?from={TODAY}")  # which makes it write what it holds
    before, ends_s = counted(), []
    while not ends_s or ends_s[-1] - ends_s[0] < 3.3:
        assert other.post("/v1/chat/completions", BODY, {"x-api-key": "k0"}).status == 200
        ends_s.append(time.monotonic())
    other.kill()
    lost = ends_s[counted() - before :]
    lost_s = ends_s[-1] - min(lost, default=ends_s[-1])
    print(f"{name}: kill -9 lost {len(lost)} of {len(ends_s)} requests, the last {lost_s:.2f} s", flush=True)


def main(name, day_count):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        is_sqlite = name == "sqlite"
        location = (
            str(folder / "accounts.db") if is_sqlite else stack.enter_context(PostgresServer()).new_database()
        )
        started_s = time.process_time()
        database = fill(location, day_count)
        print(f"Filling {day_count} days took {time.process_time() - started_s:.0f} s of CPU.", flush=True)
        tables = [
            f'[[tenants]]\nname = "t{t}"\nkeys = {[f"k{n}" for n in range(t, KEYS, TENANTS)]}'
            for t in range(TENANTS)
        ]
        (folder / "warmroute.toml").write_text("\n".join(tables))
        cluster = stack.enter_context(Cluster(tiny_model(folder / "model")))
        cluster.add_worker_process()

        def start(*flags, **options):
            price = '{"input": 0.3, "cached": 0.03, "output": 1.2}'
            return cluster.add_router(
                *flags, "--price", price, "--log-level=warning", admin_key="root", **options
            )

        routers = {
            "TOML file": start("--config", folder / "warmroute.toml"),
            name: start("--database", location),
        }
        rounds = [{kind: cpu_ms(router) for kind, router in routers.items()} for _ in range(ROUNDS + 1)][1:]
        for kind, router in routers.items():
            times_ms = sorted(each[kind] for each in rounds)
            ratio = statistics.median(each[kind] / each["TOML file"] for each in rounds)
            memory_mb = psutil.Process(router.process.pid).memory_info().rss / 1e6
            print(
                f"{kind}: {statistics.median(times_ms):.3f} ms of CPU a request ({times_ms[0]:.3f} to "
                f"{times_ms[-1]:.3f}), {ratio:.2f} times the file's; {memory_mb:.0f} MB",
                flush=True,
            )
        if not is_sqlite:
            count_transactions(database, routers[name])
        time_reports(name, routers[name])
        (folder / "sitecustomize.py").write_text(STATEMENT_LOG)
        search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        other = start("--database", location, environment={"PYTHONPATH": search_path})
        count_statements(name, other, folder / "sitecustomize.py.log")
        revoke_and_kill(name, routers[name], other)
        print(f"The machine's load average was {psutil.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--days", type=int, default=365)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers and gigabytes of files go
    main(arguments.database, arguments.days)
