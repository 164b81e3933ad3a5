"""A reply obeys its request, or says where it does not: in each dialect, from a worker and an upstream."""

import json

import pytest
from websockets.sync.client import connect

from tests.support.cluster import Cluster, Router, free_port
from tests.support.dialects import question
from tests.support.models import tiny_model
from tests.support.upstream import endpoint

CHATS = ("chat", "messages", "responses")
REPAIRS, LEFT_OUT = "x-warmroute-repairs", "x-warmroute-left-out"
CONFIG = """
admin_key = "root"

[[models]]
model = "{model}"
served_model_name = "sim"
worker = ["{worker}"]

[[models]]
served_model_name = "hosted"
upstream = ["{hosted}"]
"""

everywhere = pytest.mark.parametrize(
    ("dialect", "model", "streams"),
    [
        (dialect, model, streams)
        for dialect in CHATS
        for model in ("sim", "hosted")
        for streams in (False, True)
    ],
)


class Site:
    def __init__(self, cluster, hosted):
        self.hosted, self.worker = hosted, cluster.add_worker()
        file, port = cluster.folder / "warmroute.toml", free_port()
        file.write_text(
            CONFIG.format(model=cluster.settings.model, worker=self.worker.url, hosted=hosted.url)
        )
        self.router = Router(port, cluster.run("serve", f"--port={port}", "--config", file), "root")
        self.router.wait_for([self.worker])

    def ask(self, dialect, model, streams, text="Hi", **fields):
        path, body = question(dialect, text, stream=streams)
        return self.router.post(path, json.dumps(body | {"model": model} | fields).encode())

    def ask_on_socket(self, **fields):
        """The events of one turn."""
        with connect(f"ws{self.router.url.removeprefix('http')}/v1/responses", proxy=None) as socket:
            socket.send(json.dumps({"type": "response.create", "input": "Hi", **fields}))
            events = [json.loads(socket.recv(30))]
            while events[-1]["type"] not in ("response.completed", "response.failed", "error"):
                events.append(json.loads(socket.recv(30)))
            return events


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster, endpoint() as hosted:
        yield Site(cluster, hosted)


@pytest.fixture
def site(running):
    running.hosted.reset()
    running.worker.script()
    return running


@everywhere
def test_a_reply_names_its_repairs(site, dialect, model, streams):
    assert REPAIRS not in site.ask(dialect, model, streams).headers
    answer = site.ask(dialect, model, streams, text="Hi \ud83d", prompt_token_ids=[1])
    assert answer.status == 200
    assert "lone_surrogate" in answer.headers[REPAIRS].split(", ")


def test_a_turn_on_a_socket_names_its_repairs_in_the_first_event(site):
    assert "headers" not in site.ask_on_socket(model="sim")[0]
    first, *_, last = site.ask_on_socket(model="sim", colour="red")
    assert (first["type"], first["headers"][REPAIRS]) == ("response.created", "unknown_field")
    assert last["type"] == "response.completed"
