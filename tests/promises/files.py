"""The files that a running release leaves on disk: its database and its capture."""

import contextlib
import json
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from tests.promises.serving import ADMIN, CHAT
from tests.support.cluster import WARMROUTE, Cluster
from tests.support.models import tiny_model
from warmroute_workers.replay.traces import read_trace, trace_settings

CONFIG = """\
admin_key = "root"
price = {input = 2.0, cached = 0.5, output = 8.0}

[[tenants]]
name = "in-file"
keys = ["key"]
"""
_LIMITS = {
    "models": ["sim", "other-*"],
    "requests_per_minute": 6000,
    "tokens_per_minute": 1000000,
    "max_concurrency": 9,
    "priority": "high",
    "cache_group": "friends",
    "budget": 12.5,
    "budget_period": "day",
}
_REPORTS = (
    "/admin/tenants",
    "/admin/keys",
    "/admin/audit",
    "/admin/usage?group_by=tenant,model,day",
    "/admin/usage?group_by=tenant,key,model,day",
)
_CHANGES_BY_THE_DAY = ("spent", "resets_at")


@contextlib.contextmanager
def running(config=CONFIG, database_dump=()):
    """Yields a cluster, its worker, and a router with a database and a capture in the cluster's folder."""
    with tempfile.TemporaryDirectory() as folder, Cluster(tiny_model(folder)) as cluster:
        file, database, capture = (cluster.folder / name for name in ("toml", "database", "capture"))
        file.write_text(config)
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.executescript("\n".join(database_dump))
        worker = cluster.add_worker()
        flags = "--config", file, "--database", database, "--capture", capture
        yield cluster, worker, cluster.add_router(*flags, admin_key="root")


def store_everything():
    """Leaves tenants and keys in every state, and some traffic. Returns the files, and what they showed."""
    with running() as (cluster, _, router):
        keys = _create_tenants_and_keys(router)
        messages = CHAT["messages"]
        for key in keys * 2:  # the second request of a key continues its first
            assert router.post("/v1/chat/completions", CHAT | {"messages": messages}, _as(key)).status == 200
            messages = [*messages, {"role": "assistant", "content": "Yes."}, *CHAT["messages"]]
        _retire_some_keys(router)
        shown = reports(router)
        assert router.process.terminate() == 0
        with contextlib.closing(sqlite3.connect(cluster.folder / "database")) as connection:
            dump = list(connection.iterdump())
            spending = connection.execute("SELECT tenant, period, cost FROM spending").fetchall()
        capture = (cluster.folder / "capture").read_text().splitlines()
    with running(CONFIG, dump) as (_, worker, router):
        answers = {key: try_key(router, worker, key) for key in keys}
    return {
        "config": CONFIG,
        "database": dump,
        "reports": shown,
        "spending": spending,
        "keys": answers,
        "capture": capture,
        "traffic": read_capture(capture),
    }


def reports(router):
    return {
        path: [
            {name: value for name, value in row.items() if name not in _CHANGES_BY_THE_DAY}
            for row in _admin(router, "GET", path)
        ]
        for path in _REPORTS
    }


def try_key(router, worker, key):
    """The status that a key gets, and the cache salt of its tenant if it works."""
    status = router.post("/v1/chat/completions", CHAT, _as(key)).status
    return [status, worker.requests()[-1]["body"]["cache_salt"] if status == 200 else None]


def read_capture(lines):
    """The fleet and the conversations that `warmroute replay` finds in a capture, and how many it replays."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "capture.jsonl")).write_text("\n".join(lines) + "\n")
        summary = json.loads(subprocess.check_output([*WARMROUTE, "replay", file, "--json"]))
        return {
            "fleet": trace_settings(file),
            "conversations": [
                [[turn.prompt_tokens, turn.output_tokens, turn.finish_reason] for turn in each.turns]
                for each in read_trace(file, 0)
            ],
            "replayed_requests": summary["warmroute"]["requests"],
        }


def _create_tenants_and_keys(router):
    _admin(router, "PUT", "/admin/tenants/limited", _LIMITS | {"keys": ["imported"]})
    _admin(router, "PUT", "/admin/tenants/deleted", {})
    new_keys = [
        {"tenant": "limited", "name": "Zoë's laptop", "expires_at": "2999-01-01"},
        {"tenant": "limited", "name": "revoked"},
        {"tenant": "limited", "name": "expired"},
        {"tenant": "deleted"},
        {"tenant": "in-file"},
    ]
    return ["key", "imported", *(_admin(router, "POST", "/admin/keys", each)["key"] for each in new_keys)]


def _retire_some_keys(router):
    ids = {key["name"]: key["id"] for key in _admin(router, "GET", "/admin/keys")}
    _admin(router, "DELETE", f"/admin/keys/{ids['revoked']}")
    _admin(router, "PATCH", f"/admin/keys/{ids['expired']}", {"expires_at": "2020-01-01"})
    _admin(router, "DELETE", "/admin/tenants/deleted")


def _admin(router, method, path, body=None):
    answer = router.request(method, path, body, ADMIN)
    assert answer.status == 200, answer.body
    return answer.json()


def _as(key):
    return {"x-api-key": key}
