"""A reply obeys its request, or says where it does not: in each dialect, from a worker and an upstream."""

import json

import pytest
from websockets.sync.client import connect

from tests.api.streams import offering
from tests.support.cluster import Cluster, Reply, ToolCall
from tests.support.dialects import hear, question
from tests.support.models import tiny_model
from tests.support.upstream import USAGE, chunk, endpoint, refusal, stream

CHATS = ("chat", "messages", "responses")
REPAIRS, LEFT_OUT = "x-warmroute-repairs", "x-warmroute-left-out"
ARGUMENTS = {"read": "{}", "erase": '{"path": "~"}'}  # no other part of a reply has a tilde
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
        file = cluster.folder / "warmroute.toml"
        file.write_text(
            CONFIG.format(model=cluster.settings.model, worker=self.worker.url, hosted=hosted.url)
        )
        self.router = cluster.serve("--config", file, admin_key="root")
        self.router.wait_for([self.worker])

    def ask(self, dialect, model, streams, text="Hi", **fields):
        path, body = question(dialect, text, stream=streams)
        return self.router.post(path, json.dumps(body | {"model": model} | fields).encode())

    def script_calls(self, *names):
        self.worker.script(Reply(tool_calls=[ToolCall(name, ARGUMENTS[name]) for name in names]))
        functions = [{"name": name, "arguments": ARGUMENTS[name]} for name in names]
        calls = [{"index": at, "id": f"c{at}", "function": each} for at, each in enumerate(functions)]
        events = [chunk({"tool_calls": [call]}) for call in calls]
        self.hosted.reset(stream(*events, chunk({}, "tool_calls", usage=USAGE), "[DONE]"))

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


def one_call_only(dialect):
    if dialect == "messages":
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    return {"parallel_tool_calls": False}


@everywhere
def test_no_forbidden_call_gets_out(site, dialect, model, streams):
    both = offering("read", "erase")[dialect]
    for fields in (both, offering("read")[dialect]):  # a name that was not offered is the agent's to refuse
        site.script_calls("read", "erase")
        assert b"~" in site.ask(dialect, model, streams, **fields).body
    for fields in (
        both | {"tool_choice": "none"},
        both | {"tool_choice": {"type": "function", "name": "read"}},
        both | one_call_only(dialect),
        {},
    ):
        site.script_calls("read", "erase")
        answer = site.ask(dialect, model, streams, **fields)
        has_failed = answer.status == 502 or hear(dialect, answer.body).endings == ["error"]
        if has_failed or model == "hosted":
            assert has_failed and b"~" not in answer.body, fields
        else:  # a worker enforces some of these itself, or leaves the call as text
            assert b"~" not in answer.body or "~" in hear(dialect, answer.body).text


def test_no_forbidden_call_gets_out_on_a_socket(site):
    site.script_calls("erase")
    events = site.ask_on_socket(model="hosted", tool_choice="none", **offering("erase")["responses"])
    assert (events[-1]["type"], events[-1]["status"]) == ("error", 502)
    assert "~" not in str(events)


@pytest.mark.parametrize("model", ["sim", "hosted"])
def test_a_thinking_budget_that_cannot_be_kept_is_named(site, model):
    def left_out(budget_tokens):
        thinking = {"type": "enabled", "budget_tokens": budget_tokens}
        answer = site.ask("messages", model, True, thinking=thinking)
        assert answer.status == 200
        return answer.headers.get(LEFT_OUT)

    assert (left_out(20), left_out(99)) == ("thinking.budget_tokens", None)


def test_a_hint_is_named_for_a_worker_and_sent_to_an_upstream(site):
    assert site.ask("chat", "sim", True, verbosity="low").headers[LEFT_OUT] == "verbosity"
    assert LEFT_OUT not in site.ask("chat", "hosted", True, verbosity="low").headers
    assert site.hosted.requests[-1]["body"]["verbosity"] == "low"


@pytest.mark.parametrize("streams", [False, True])
def test_old_turns_are_dropped_until_an_upstream_takes_the_prompt(site, streams):
    too_long = refusal(400, "Your input exceeds the context window.", code="context_length_exceeded")
    turns = [{"role": role, "content": f"Turn {n}"} for n in range(20) for role in ("assistant", "user")]
    fields = {"input": turns, "instructions": "Be brief."}
    site.hosted.replies = [too_long] * 2
    answer = site.ask("responses", "hosted", streams, truncation="auto", **fields)
    assert (hear("responses", answer.body).text, answer.headers[REPAIRS]) == ("Hello", "skipped_old_turns")
    whole, shorter, taken = (each["body"]["messages"] for each in site.hosted.requests)
    assert len(whole) > len(shorter) > len(taken) > 5
    assert taken == [whole[0], *whole[1 - len(taken) :]]
    for truncation, most_asked in (("disabled", 1), ("auto", 9)):
        site.hosted.reset(too_long)
        answer = site.ask("responses", "hosted", streams, truncation=truncation, **fields)
        assert b"context_length_exceeded" in answer.body and len(site.hosted.requests) <= most_asked


def test_an_upstream_gets_no_billing_line(site):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    assert site.ask("messages", "hosted", True, system=system).status == 200
    assert site.hosted.requests[-1]["body"]["messages"][0] == {"role": "system", "content": "Be brief."}
