"""Plain endpoints as models, fallback between models, and weighted aliases."""

import itertools
import json
import operator
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, free_port, wait_until
from tests.support.dialects import DIALECTS, hear, question
from tests.support.models import tiny_model
from tests.support.upstream import USAGE, chunk, endpoint, refusal, stream

CHATS = ("chat", "messages", "responses")
MODEL = "x-warmroute-model"
JSON = {"content-type": "application/json"}
WHOLE_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}
CONFIG = """
admin_key = "root"
probe_interval_s = 0.1
database = "{database}"

[[models]]
model = "{model}"
served_model_name = "sim"
worker = ["{worker}"]
max_queue_length = 1
fallback = ["nowhere", "hosted"]

[[models]]
model = "{model}"
served_model_name = "unmanned"
fallback = ["sim"]

[[models]]
served_model_name = "hosted"
upstream = ["{hosted}"]
upstream_model = "theirs"
upstream_api_key = "upstream-secret"
price = {{input = {nonce}}}

[[models]]
served_model_name = "nowhere"
upstream = ["http://127.0.0.1:{closed_port}/v1"]

[[models]]
served_model_name = "pair"
upstream = ["{hosted}", "{other}"]
price = {{input = {nonce}}}

[[models]]
served_model_name = "relayed"
upstream = ["{worker}/v1"]
upstream_model = "sim"

[[aliases]]
name = "canary"
weights = {{sim = 3, hosted = {weight}}}
defaults = {{temperature = 0.2, max_tokens = 7}}

[[tenants]]
name = "all"
keys = ["client-secret"]

[[tenants]]
name = "inside"
keys = ["inside"]
models = ["sim", "unmanned"]
"""


class Site:
    def __init__(self, cluster, hosted, other):
        self.hosted, self.other = hosted, other
        self.worker = cluster.add_worker(context_tokens=2048, max_running=2)
        self.file, self._nonces = cluster.folder / "warmroute.toml", itertools.count()
        self._fields = {
            "model": cluster.settings.model,
            "worker": self.worker.url,
            "database": cluster.folder / "accounts.db",
            "closed_port": free_port(),
        }
        self.write()
        self.router = cluster.serve("--config", self.file, admin_key="root")
        self.router.headers["authorization"] = "Bearer client-secret"
        self.router.admin_headers = {"authorization": "Bearer root"}
        self.router.wait_for([self.worker])

    def write(self, weight=1):
        """Each new price makes the upstream models start afresh, with nothing learnt."""
        urls = {"hosted": self.hosted.url, "other": self.other.url}
        self.file.write_text(CONFIG.format(weight=weight, nonce=next(self._nonces), **urls, **self._fields))

    def reload(self, **changes):
        self.write(**changes)
        assert self.router.post("/admin/reload", None, self.router.admin_headers).status == 200

    def ask(self, model, dialect="chat", text="Hi", key="client-secret", **options):
        path, body = question(dialect, text, **{"stream": False, **options})
        return self.router.post(path, body | {"model": model}, {"authorization": f"Bearer {key}"})

    def record(self, answer):
        return self.router.get(
            f"/admin/requests/{answer.headers['x-request-id']}", self.router.admin_headers
        ).json()


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    with (
        Cluster(tiny_model(tmp_path_factory.mktemp("model"), config={"vision_config": {}})) as cluster,
        endpoint() as one,
        endpoint() as two,
    ):
        site = Site(cluster, one, two)
        yield site
        assert (
            "secret" not in site.router.process.output() and "Traceback" not in site.router.process.output()
        )


@pytest.fixture
def site(running_site):
    running_site.hosted.reset()
    running_site.other.reset()
    running_site.worker.faults()
    running_site.reload()
    running_site.router.wait_for([running_site.worker])
    return running_site


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("dialect", CHATS)
def test_an_upstream_answers_in_every_dialect_and_learns_nothing_of_ours(site, dialect, streamed):
    answer = site.ask(
        "hosted", dialect, stream=streamed, cache_salt="salty", priority=1, kv_transfer_params={"a": 1}
    )
    heard = hear(dialect, answer.body)
    assert (heard.text, heard.usage, heard.endings) == ("Hello", (11, 2), ["finished"])
    assert (answer.headers[MODEL], answer.headers["x-warmroute-prompt-mode"]) == ("hosted", "worker")
    assert b"theirs" not in answer.body
    [sent] = site.hosted.requests
    assert (sent["path"], sent["headers"]["authorization"]) == (
        "/v1/chat/completions",
        "Bearer upstream-secret",
    )
    streaming = {"stream", "stream_options"} if streamed else set()
    fields = {"model", "messages", "max_tokens", "prompt_cache_key", *streaming}
    assert sent["body"].keys() - {"reasoning_effort"} == fields
    assert not any(word in str(sent) for word in ("client-secret", "warmroute", "salty"))
    assert site.record(answer)["cached_tokens"] == 8


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_worker_as_a_plain_endpoint_says_what_it_says_as_a_worker(site, dialect):
    assert hear(dialect, site.ask("relayed", dialect, stream=True).body) == hear(
        dialect, site.ask("sim", dialect).body
    )


def test_lists_embeddings_and_counts_go_through(site):
    for path, body, field in (
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, "choices"),
        ("/v1/embeddings", {"input": list("abcd")}, "data"),
    ):
        assert [
            each["index"] for each in site.router.post(path, body | {"model": "relayed"}).json()[field]
        ] == [0, 1, 2, 3]
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    counts = [
        site.router.post("/v1/messages/count_tokens", body | {"model": name}).json()
        for name in ("relayed", "sim")
    ]
    assert counts[0] == counts[1] and counts[0]["input_tokens"] > 0
    assert b"upstream model" in site.router.post("/tokenize", {"model": "hosted", "prompt": "a"}).body


@pytest.mark.parametrize(("model", "is_free"), [("relayed", False), ("sim", True)])
def test_a_count_is_free_on_a_worker_and_charged_where_a_provider_bills_it(site, model, is_free):
    def used():
        rows = site.router.get("/v1/usage").json()
        return rows, [
            site.router.metric(f"warmroute_{name}_tokens_total") for name in ("prompt", "completion")
        ]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    body = {"model": model, "messages": [{"role": "user", "content": [image]}]}
    before, asked_count = used(), site.worker.request_count()
    answer = site.router.post("/v1/messages/count_tokens", body)
    assert answer.json()["input_tokens"] > 0, answer.body
    assert site.worker.request_count() == asked_count + 1
    assert list(map(operator.eq, used(), before)) == [is_free, is_free]
    assert site.ask(model).status == 200 and all(map(operator.ne, used(), before))


def test_a_tool_loop_reaches_it_in_openai_s_shape_and_calls_come_back_apart(site):
    calls = [
        {"id": f"c{n}", "index": 0, "function": {"name": "read", "arguments": f'{{"n": {n}}}'}}
        for n in (1, 2)
    ]
    site.hosted.replies = [
        stream(*(chunk({"tool_calls": [call]}) for call in calls), chunk({}, "tool_calls"))
    ]
    used = {"type": "tool_use", "id": "c0", "name": "read", "input": {"n": 0}}
    messages = [
        {"role": "user", "content": "Read."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": ""}, used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c0", "content": "42"}]},
    ]
    tools = [{"name": "read", "input_schema": {"type": "object"}}]
    answer = site.router.post(
        "/v1/messages", {"model": "hosted", "max_tokens": 9, "messages": messages, "tools": tools}
    )
    assert [block["input"] for block in answer.json()["content"]] == [{"n": 1}, {"n": 2}]
    _, reply, result = site.hosted.requests[0]["body"]["messages"]
    assert (reply["reasoning_content"], json.loads(reply["tool_calls"][0]["function"]["arguments"])) == (
        "Hm",
        {"n": 0},
    )
    assert result == {"role": "tool", "tool_call_id": "c0", "content": "42"}
    assert site.record(answer)["repairs"] == {"estimated_usage": 1}


def test_a_field_that_it_does_not_know_is_given_up_once(site):
    site.hosted.replies = [
        refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        refusal(400, "Unrecognized request argument supplied: reasoning_effort"),
    ]
    answers = [site.ask("hosted", reasoning_effort="high") for _ in range(2)]
    assert [site.record(answer)["repairs"] for answer in answers] == [{"skipped_reasoning_effort": 1}] * 2
    assert len(site.hosted.requests) == 4 and site.hosted.requests[-1]["body"]["max_completion_tokens"] == 100


@pytest.mark.parametrize(
    ("reply", "status", "told"),
    [
        (refusal(400, "Bad 'Hi' for upstream-secret"), 400, "Bad 'Hi' for [upstream_api_key]"),
        (refusal(400, "Too long.", code="context_length_exceeded"), 400, "context_length_exceeded"),
        (refusal(401, "Wrong key upstream-secret"), 503, "check upstream_api_key"),
        ((307, {"location": "/elsewhere"}, ""), 503, "status 307"),
        (stream(chunk({"content": "Hel"})), 502, "before the reply was finished"),
        (stream(chunk({"content": "Hel"}), {"error": {"message": "Oops"}}), 502, "status 500"),
        (stream(chunk({}, "stop", usage=USAGE)), 502, "sent none of them"),
        (stream("{garbage"), 502, "not a chunk"),
    ],
)
def test_its_failures_are_loud(site, reply, status, told):
    site.hosted.replies = [reply]
    answer = site.ask("hosted")
    assert (answer.status, len(site.hosted.requests)) == (status, 1) and told in answer.body.decode()
    assert b"upstream-secret" not in answer.body and "Hi" not in site.record(answer)["reason"]


def test_a_whole_reply_in_place_of_a_stream_and_impossible_usage_are_mended(site):
    whole = {"id": "up-1", "choices": [WHOLE_CHOICE], "usage": {"prompt_tokens": -5}}
    site.hosted.replies = [(200, JSON, json.dumps(whole))]
    answer = site.ask("hosted", "messages", stream=True)
    assert hear("messages", answer.body).text == "Hello"
    assert site.record(answer)["repairs"] == {"estimated_usage": 1}


def test_its_rate_limit_is_respected(site):
    site.hosted.replies = [refusal(429, "Slow down", {"retry-after": "40"})]
    answers = [site.ask("hosted") for _ in range(3)]
    assert [answer.status for answer in answers] == [503] * 3 and len(site.hosted.requests) == 1
    assert 1 < int(answers[-1].headers["retry-after"]) <= 40


def turns(site, model, number, header):
    messages, seen = (
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Task {number}"}],
        set(),
    )
    for _ in range(2):
        seen.add(
            site.router.post("/v1/chat/completions", {"model": model, "messages": messages}).headers[header]
        )
        messages += [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "More"}]
    [only] = seen
    return only


def test_a_conversation_keeps_to_one_endpoint_unless_that_fails(site):
    homes = [turns(site, "pair", number, "x-warmroute-worker") for number in range(20)]
    assert set(homes) == {site.hosted.url, site.other.url}
    site.hosted.reset(refusal(500, "Oops"))
    assert turns(site, "pair", homes.index(site.hosted.url), "x-warmroute-worker") == site.other.url


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"prompt_logprobs": 1}], ids=str)
@pytest.mark.parametrize("content", ['{"choices": [{"index": 0, "mess', "<html>", "{}", '{"choices": []}'])
def test_a_200_that_holds_no_reply_counts_against_the_endpoint_and_the_next_answers(site, content, options):
    home = site.ask("pair").headers["x-warmroute-worker"]
    bad, good = (site.hosted, site.other) if home == site.hosted.url else (site.other, site.hosted)
    bad.reset((200, JSON, content))
    good.reset((200, JSON, json.dumps({"choices": [WHOLE_CHOICE], "usage": USAGE})))
    answer = site.ask("pair", **options)
    assert (answer.status, answer.headers["x-warmroute-worker"]) == (
        200,
        good.url,
    ) and b"Hello" in answer.body
    assert [(each["worker"], each["kind"]) for each in site.record(answer)["failures"]] == [(home, "broken")]
    upstreams = site.router.get("/admin/status", site.router.admin_headers).json()["upstreams"]
    [pair] = [each["endpoints"] for each in upstreams if each["name"] == "pair"]
    assert {each["url"]: each["state"] for each in pair} == {bad.url: "down", good.url: "ready"}


def test_a_ranking_whose_usage_has_other_names_is_estimated(site):
    ranking = {"results": [{"index": 0, "relevance_score": 0.5}], "usage": {"total_tokens": 3}}
    site.hosted.replies = [(200, JSON, json.dumps(ranking))]
    answer = site.router.post("/v1/rerank", {"model": "hosted", "query": "a", "documents": ["b"]})
    assert answer.json()["results"] == ranking["results"]
    assert site.record(answer)["repairs"] == {"estimated_usage": 1}


def test_an_alias_shares_conversations_and_a_reload_moves_only_what_it_must(site):
    before = [turns(site, "canary", number, MODEL) for number in range(80)]
    site.reload(weight=3)
    after = [turns(site, "canary", number, MODEL) for number in range(80)]
    assert 10 <= before.count("hosted") <= 30 and 30 <= after.count("hosted") <= 50
    assert Counter(zip(before, after, strict=True))["hosted", "sim"] == 0
    assert {site.ask("canary", text=f"Task {n}", key="inside").headers[MODEL] for n in range(20)} == {"sim"}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_alias_s_defaults_yield_to_the_client(site, dialect):
    for options, temperature in (({}, 0.2), ({"temperature": 0}, 0)):
        assert site.ask("canary", dialect, key="inside", **options).status == 200
        assert [site.worker.requests()[-1]["body"][name] for name in ("temperature", "max_tokens")] == [
            temperature,
            100,
        ]


def test_every_name_is_listed_for_those_who_may_use_it(site):
    listed = [
        site.router.get("/v1/models", {"authorization": f"Bearer {key}"}).json()["data"]
        for key in ("client-secret", "inside")
    ]
    assert [{each["id"] for each in models} for models in listed] == [
        {"sim", "unmanned", "hosted", "nowhere", "pair", "relayed", "canary"},
        {"sim", "unmanned", "canary"},
    ]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("dialect", CHATS)
def test_a_prompt_that_is_too_long_falls_back_and_all_say_who_answered(site, dialect, streamed):
    answer = site.ask("sim", dialect, "tell me more " * 2000, stream=streamed)
    assert hear(dialect, answer.body).text == "Hello" and b'"model":"hosted"' in answer.body
    assert answer.headers[MODEL] == "hosted" and answer.headers["x-warmroute-render-version"] is None
    record = site.record(answer)
    assert (record["model"], record["prompt_tokens"]) == ("hosted", USAGE["prompt_tokens"])
    assert [each["model"] for each in record["fallbacks"]] == ["sim", "nowhere"]


@pytest.mark.parametrize("fault", [{"status": 429}, {"status": 500}, {"unhealthy": True}], ids=str)
def test_a_model_that_cannot_answer_falls_back(site, fault):
    site.worker.faults(**fault)
    assert wait_until(lambda: site.ask("sim", stream=True).headers[MODEL] == "hosted")


def test_a_full_queue_falls_back(site):
    site.worker.faults(hang=True)
    with ThreadPoolExecutor(6) as clients:  # the worker runs two, and one may wait
        answers = [clients.submit(site.ask, "sim", text=f"Task {n}") for n in range(6)]
        wait_until(lambda: site.hosted.requests)
        site.worker.faults()
    assert {answer.result().headers[MODEL] for answer in answers} == {"sim", "hosted"}


def test_prompts_go_only_where_they_may(site):
    too_long = "tell me more " * 2000
    assert site.ask("unmanned").headers[MODEL] == "sim"
    assert site.ask("unmanned", text=too_long).status == 503  # not by way of sim's own list
    assert site.ask("sim", text=too_long, key="inside").json()["error"]["code"] == "context_length_exceeded"
    assert site.ask("sim", "completions", [5] * 3000).status == 400  # ids are other text elsewhere
    assert site.ask("sim", temperature=-1).status == 400
    site.worker.faults(die_after_tokens=5)
    assert hear("chat", site.ask("sim", stream=True).body).endings == ["error"]  # it had begun
    assert site.hosted.requests == []


def test_if_no_model_answers_the_client_hears_of_its_own(site):
    site.hosted.reset(refusal(500, "Oops"))
    answer = site.ask("sim", text="tell me more " * 2000)
    assert (
        answer.json()["error"]["code"] == "context_length_exceeded" and site.record(answer)["model"] == "sim"
    )
