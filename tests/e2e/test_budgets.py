"""Budgets bind, on workers and upstreams and across processes, and ordinary agents do not notice them."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.dialects import DIALECTS, hear, question
from tests.support.models import tiny_model
from tests.support.redis import RedisServer
from tests.support.upstream import endpoint, refusal
from warmroute_workers.sim.server.script import Reply

CONFIG = """
admin_key = "root"
probe_interval_s = 0.1
database = "{folder}/accounts.db"

[[models]]
model = "{model}"
served_model_name = "sim"
worker = ["{worker}"]
price = {{output = {price}}}

[[models]]
served_model_name = "relayed"
upstream = ["{worker}/v1"]
upstream_model = "sim"
price = {{output = 1000}}

[[models]]
served_model_name = "hosted"
upstream = ["{hosted}"]
price = {{input = 1000}}

[[models]]
served_model_name = "unpriced"
upstream = ["{hosted}"]
"""
NAMES = (f"tenant-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster, endpoint() as hosted:
        cluster.add_worker()
        cluster.hosted = hosted
        yield cluster


def configure(cluster, price=1000):
    """By default, a budget of 1 buys 1,000 output tokens."""
    places = {"model": cluster.settings.model, "worker": cluster.workers[0].url, "hosted": cluster.hosted.url}
    (cluster.folder / "router.toml").write_text(CONFIG.format(folder=cluster.folder, price=price, **places))


def start(cluster, *flags):
    configure(cluster)
    flags = "--config", cluster.folder / "router.toml", *flags
    router = cluster.serve(*flags, admin_key="root", environment={"TMPDIR": str(cluster.folder)})
    router.wait_for(cluster.workers)
    return router


@pytest.fixture(scope="module")
def router(cluster):
    return start(cluster)


@pytest.fixture
def worker(cluster):
    """It writes until its cap stops it."""
    cluster.workers[0].script(Reply(text="word " * 3000, repeat=True))
    return cluster.workers[0]


class Payer:
    def __init__(self, router, budget):
        self.router, self.name = router, next(NAMES)
        router.request("PUT", f"/admin/tenants/{self.name}", {"budget": budget}, router.admin_headers)
        key = router.post("/admin/keys", {"tenant": self.name}, router.admin_headers).json()["key"]
        self.headers = {"x-api-key": key}

    def ask(self, dialect="chat", stream=False, **fields):
        return self.router.post(*question(dialect, "Hi.", stream=stream, **fields), self.headers)

    def ask_at_once(self, count, **fields):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda _: self.ask(**fields), range(count)))

    def spent(self):
        return sum(row["cost"] for row in self.router.get("/v1/usage", self.headers).json())


@pytest.mark.parametrize(
    ("dialect", "stream", "model"), [*itertools.product(DIALECTS, (False, True), ("sim", "relayed"))]
)
def test_a_reply_ends_with_its_budget(router, worker, dialect, stream, model):
    payer = Payer(router, 0.1)
    answer = payer.ask(dialect, stream, model=model, max_tokens=32000)
    assert hear(dialect, answer.body).usage[1] == 100
    assert "budget_cap" in answer.headers["x-warmroute-repairs"]
    assert payer.ask(dialect, stream, model=model).status == 402
    assert payer.spent() == pytest.approx(0.1)


@pytest.mark.parametrize("model", ["sim", "relayed"])
def test_choices_lists_and_bursts_stay_within_a_budget(router, worker, model):
    payer = Payer(router, 1)
    assert payer.ask(model=model, n=128, max_tokens=1000).status == 402
    listed = {"model": model, "prompt": ["Hi."] * 100, "max_tokens": 1000}
    assert router.post("/v1/completions", listed, payer.headers).status == 402
    answers = payer.ask_at_once(30, model=model, max_tokens=300)
    assert sorted(answer.status for answer in answers) == [200] * 4 + [402] * 26
    assert payer.spent() == pytest.approx(1)
    uncapped = Payer(router, 1)
    assert uncapped.ask(model=model, n=4, max_tokens=None).status == 200
    assert uncapped.spent() == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "max_tokens"), [*itertools.product(("sim", "relayed"), (2000, 32000, None))]
)
def test_agents_that_ask_for_much_and_use_little_are_all_served(router, worker, model, max_tokens):
    worker.script(Reply(text="Done.", repeat=True))
    answers = Payer(router, 3).ask_at_once(10, model=model, max_tokens=max_tokens)
    assert [hear("chat", answer.body).text for answer in answers] == ["Done."] * 10


def test_a_large_budget_changes_no_request(router, worker):
    worker.script("Done.")
    answer = Payer(router, 1e6).ask(model="relayed", max_tokens=None)
    assert answer.status == 200 and "x-warmroute-repairs" not in answer.headers
    assert not {"max_tokens", "max_completion_tokens"} & worker.requests()[-1]["body"].keys()


def test_no_budget_pays_for_an_upstream_without_a_price(cluster, router):
    cluster.hosted.reset()
    answer = Payer(router, 0.01).ask(model="unpriced")
    assert answer.status == 403 and b"price" in answer.body and not cluster.hosted.requests
    assert Payer(router, None).ask(model="unpriced").status == 200


def test_counting_on_an_upstream_is_paid_for(cluster, router):
    choice = {"index": 0, "message": {"content": "H"}, "finish_reason": "length"}
    reply = {"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 1}}
    cluster.hosted.reset((200, {"content-type": "application/json"}, json.dumps(reply)))
    payer, body = Payer(router, 0.01), {"model": "hosted", "messages": [{"role": "user", "content": "Hi."}]}
    statuses = [router.post("/v1/messages/count_tokens", body, payer.headers).status for _ in range(2)]
    assert (statuses, payer.spent()) == ([200, 402], pytest.approx(0.011))


def test_a_price_is_fixed_when_a_request_starts(cluster, router, worker):
    payer = Payer(router, None)
    worker.faults(hang=True)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(payer.ask, max_tokens=50)
        wait_until(worker.open_requests)
        configure(cluster, price=0)
        assert router.post("/admin/reload", None, router.admin_headers).status == 200
        worker.faults()
    assert asked.result().status == payer.ask().status == 200
    assert payer.spent() == pytest.approx(0.05)
    configure(cluster)
    assert router.post("/admin/reload", None, router.admin_headers).status == 200


def test_processes_share_one_budget(cluster, worker):
    with RedisServer() as redis:
        router = start(cluster, "--processes=2", "--redis", redis.url)
        wait_until(lambda: router.metric("warmroute_replica_peers") == 2)
        payer = Payer(router, 1)
        answers = payer.ask_at_once(30, max_tokens=1000)
        assert sorted(answer.status for answer in answers) == [200] + [402] * 29
        assert router.process.terminate() == 0


def test_the_ledger_tells_of_no_hit_in_a_cache_that_tenants_share(cluster, router):
    def cached_tokens():
        payer = Payer(router, 100)
        assert payer.ask(model="hosted").status == 200
        return [row["cached_tokens"] for row in router.get("/v1/usage", payer.headers).json()]

    cluster.hosted.reset()
    assert cached_tokens() == [8]
    cluster.hosted.replies = [refusal(400, "Unrecognized request argument supplied: prompt_cache_key")]
    assert cached_tokens() == [0]
