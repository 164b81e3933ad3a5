"""Programs written against a release keep working, and what it stored opens whole."""

import base64
import contextlib
import json
from urllib.parse import urlsplit

import msgspec
import pytest

from tests.promises import files, interface, serving
from tests.promises.snapshot import RELEASES
from tests.support.cluster import wait_until
from warmroute.api.encoded import inward_call_id
from warmroute.fleet.engines.info import AddOn
from warmroute.storage.accounts import read_changes
from warmroute.storage.database import Database


@pytest.fixture(scope="module", params=sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return {file.stem: json.loads(file.read_text()) for file in request.param.glob("*.json")}


@pytest.fixture(scope="module")
def running(release):
    """Today's router, with the release's file and its Redis."""
    stored = release["stored"]
    with serving.running(stored["config"], stored["redis"]) as running:
        yield running


@pytest.fixture(
    scope="module", params=sorted(RELEASES.glob("*/files.json")), ids=lambda file: file.parent.name
)
def left_on_disk(request):
    """The first release had no database and no capture."""
    return json.loads(request.param.read_text())


def test_every_flag_and_its_choices_are_kept(release):
    flags = interface.describe_flags()
    lost = [
        flag
        for flag, old in release["flags"].items()
        if flag not in flags or (flags[flag] and set(old) - set(flags[flag]))
    ]
    assert lost == []


def test_every_route_header_field_and_metric_is_kept(release, running):
    paths = {entry.split()[2] for entry in release["http"] if entry.startswith("route ")}
    assert sorted(set(release["http"]) - set(serving.describe_http(running.router, paths))) == []


def holds(current, released):
    """Whether all that was released is there. More may have been added, and a null filled in."""
    if isinstance(released, dict):
        return all(name in current and holds(current[name], value) for name, value in released.items())
    if isinstance(released, list):
        return len(current) == len(released) and all(map(holds, current, released))
    return released is None or current == released


def test_stored_responses_open_whole(release, running):
    for response in release["stored"]["responses"]:
        answer = wait_until(
            lambda r=response: (got := running.router.get(f"/v1/responses/{r['id']}")).status != 503 and got
        )
        assert answer.status == 200 and holds(answer.json(), response), answer.body
    for response_id, items in release["stored"].get("input_items", {}).items():
        assert holds(running.router.get(f"/v1/responses/{response_id}/input_items").json(), items)


def test_stored_and_sealed_history_gives_the_same_prompt_and_cache(release, running):
    stored = release["stored"]
    for use in stored["uses"]:
        assert serving.ids_sent(running, use["path"], use["body"]) == use["ids"]
    assert running.worker.requests()[-1]["body"]["cache_salt"] == stored["salt"]
    assert {sealed: inward_call_id(sealed) for sealed in stored["call_ids"]} == stored["call_ids"]


def test_changes_to_workers_still_hold(running):
    wait_until(lambda: running.router.workers().get(serving.ABSENT_WORKER, {}).get("state") == "draining")


def test_a_released_replica_is_heard(release, running):
    stored = release["stored"]
    # The report names the worker that it was made with. Ports of one length keep its encoding whole.
    old, new = (urlsplit(url).netloc.encode() for url in (stored["worker"], running.worker.url))
    assert len(old) == len(new)
    report = {name: base64.b64decode(value).replace(old, new) for name, value in stored["report"].items()}
    with running.redis.client() as client:
        wait_until(
            lambda: (
                client.xadd("warmroute:v1:reports", report)
                and running.router.workers()[running.worker.url]["peer_inflight"] == 1
            )
        )


def test_a_released_add_on_is_understood_and_its_fields_are_kept(release, running):
    info = release["stored"]["info"]
    add_on = msgspec.convert(info, AddOn)
    assert (add_on.render_version, add_on.boot_id) == (info["render_version"], info["boot_id"])
    today = running.worker.get("/warmroute/info").json()
    assert today["format"] == info["format"] and today.keys() >= info.keys()


def test_a_released_database_opens_whole(left_on_disk):
    with files.running(left_on_disk["config"], left_on_disk["database"]) as (cluster, worker, router):
        assert holds(files.reports(router), left_on_disk["reports"])
        # The router shows only today's spending, so that of the release's day is read from the tables.
        database = Database(str(cluster.folder / "database"))
        with contextlib.closing(database), database.engine.connect() as connection:
            spending = read_changes(connection, known_revision=None, month="").spending
        assert sorted(map(list, spending)) == sorted(left_on_disk["spending"])
        assert {key: files.try_key(router, worker, key) for key in left_on_disk["keys"]} == left_on_disk[
            "keys"
        ]


def test_a_released_capture_opens_whole(left_on_disk):
    assert holds(files.read_capture(left_on_disk["capture"]), left_on_disk["traffic"])
