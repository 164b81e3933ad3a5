"""KV moves through the router: prefill apart, pulls from a peer, and each way in which a move can fail."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, Reply, ToolCall, wait_until
from tests.support.delay import delaying
from tests.support.dialects import DIALECTS, hear, question
from tests.support.models import tiny_model

SOURCE = "x-warmroute-kv-source"
_numbers = itertools.count()


def long_text():
    return f"{next(_numbers)} " + "tell me more " * 1500


def record_of(router, answer):
    return router.get(f"/admin/requests/{answer.headers['x-request-id']}").json()


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def is_idle(router, workers):
    rows = router.workers().values()
    return not any(row["inflight"] for row in rows) and not any(worker.open_requests() for worker in workers)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(model):
    """A router whose one worker computes everything: its answers are the right ones."""
    with Cluster(model) as cluster:
        cluster.add_worker()
        yield cluster.add_router()


class Split:
    def __init__(self, cluster, *flags, prefiller=(), **decoder):
        self.prefiller = cluster.add_worker(role="prefill", **dict(prefiller))
        self.decoder = cluster.add_worker(role="decode", **decoder)
        self.workers = [self.prefiller, self.decoder]
        flags = (f"--prefill-worker={self.prefiller.url}", "--prefill-split=always", *flags)
        self.router = cluster.add_router(*flags, "--stall-timeout-s=1.5", workers=[self.decoder])

    def first_split(self, dialect="chat", **options):
        """A source is not named until a round of probes has found it well."""
        self.router.wait_for(self.workers)
        ask = lambda: self.router.post(*question(dialect, long_text(), stream=False, **options))  # noqa: E731
        return wait_until(lambda: (answer := ask()).headers[SOURCE] and answer)


@pytest.fixture(scope="module")
def split(model):
    with Cluster(model) as cluster:
        split = Split(cluster)
        split.first_split()
        yield split
        assert split.decoder.wrong_kv_requests() == 0


@pytest.fixture
def cluster(model):
    with Cluster(model) as cluster:
        yield cluster
        assert not any(worker.wrong_kv_requests() for worker in cluster.workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_split_gives_the_reply_of_a_plain_run(split, plain, dialect, stream):
    asked = question(dialect, long_text(), stream=stream, max_tokens=20, cache_salt="mine")
    answer = split.router.post(*asked)
    assert (answer.headers[SOURCE], answer.headers["x-warmroute-worker"]) == (
        split.prefiller.url,
        split.decoder.url,
    )
    assert hear(dialect, answer.body) == hear(dialect, plain.post(*asked).body)
    first, second = (worker.requests()[-1] for worker in split.workers)
    for leg in (first, second):
        assert leg["headers"]["x-warmroute-render-version"] == answer.headers["x-warmroute-render-version"]
        assert leg["body"]["cache_salt"] == "mine"
    assert first["body"]["max_tokens"] == 1 and second["body"]["kv_transfer_params"]["do_remote_prefill"]
    assert record_of(split.router, answer)["kv_move"] == "split"


def test_a_split_keeps_tools(split):
    split.decoder.script(Reply(tool_calls=[ToolCall("read", {"path": "a"})]))
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    answer = split.router.post(*question("chat", long_text(), stream=False, tools=tools))
    assert answer.headers[SOURCE] == split.prefiller.url
    assert answer.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "read"


def test_a_client_names_no_source(split):
    theirs = {
        "do_remote_prefill": True,
        "remote_host": "192.0.2.1",
        "remote_kv_source": {"remote_host": "192.0.2.1"},
    }
    asked = question(
        "chat",
        long_text(),
        stream=False,
        kv_transfer_params=theirs,
        vllm_xargs={"kv_transfer_params": theirs},
    )
    assert split.router.post(*asked).status == 200
    assert not any("192.0.2.1" in str(worker.requests()[-1]) for worker in split.workers)


def test_several_choices_share_no_hand_over(split):
    answer = split.router.post(*question("chat", long_text(), stream=False, n=2))
    assert len(answer.json()["choices"]) == 2 and answer.headers[SOURCE] is None


@pytest.mark.parametrize(
    "fault",
    [{"status": 500}, {"status": 409}, {"status": 400}, {"hang": True}, {"ignore_ids": True}],
    ids=str,
)
def test_a_failed_prefill_is_invisible(cluster, plain, fault):
    split = Split(cluster)
    split.first_split()
    split.prefiller.faults(**fault)
    asked = question("chat", long_text(), stream=True, max_tokens=20)
    asked[1]["messages"].insert(0, {"role": "system", "content": "Be brief."})  # which only our ids hold
    answer = split.router.post(*asked)
    assert hear("chat", answer.body) == hear("chat", plain.post(*asked).body)
    assert answer.headers[SOURCE] is None and record_of(split.router, answer)["failed_moves"] == 1


def test_a_decoder_that_fails_to_load_computes_the_prompt(cluster, plain):
    """Stock vLLM answers 500 then. Here the lease is gone before the decoder reads it."""
    split = Split(cluster, "--keep-alive-interval-s=0.1", recomputes_failed_loads=False)
    split.first_split()
    split.decoder.faults(hang=True)
    count, asked = split.decoder.request_count(), question("chat", long_text(), stream=True, max_tokens=20)
    with split.router.open("POST", *asked) as response:
        wait_until(lambda: split.decoder.request_count() > count)
        split.prefiller.restart()
        split.decoder.faults()
        assert hear("chat", response.read()) == hear("chat", plain.post(*asked).body)


def test_a_hand_over_is_not_used_late(cluster, plain):
    split = Split(cluster, prefiller={"hand_over_lease_s": 1e-6})
    split.router.wait_for(split.workers)
    wait_until(
        lambda: record_of(split.router, split.router.post(*question("chat", long_text(), stream=False)))[
            "failed_moves"
        ]
    )
    assert "do_remote_prefill" not in split.decoder.requests()[-1]["body"]["kv_transfer_params"]


@pytest.mark.parametrize("recomputes", [True, False])
def test_a_hand_over_that_the_network_delays_past_its_lease_is_not_used(cluster, plain, recomputes):
    prefiller = cluster.add_worker(role="prefill", hand_over_lease_s=2)
    decoder = cluster.add_worker(role="decode", recomputes_failed_loads=recomputes)
    with delaying(decoder.url, b'"do_remote_prefill"') as network, ThreadPoolExecutor() as threads:
        flags = f"--prefill-worker={prefiller.url}", "--prefill-split=always"
        router = cluster.add_router(*flags, workers=[network])
        router.wait_for([prefiller])
        wait_until(lambda: router.post(*question("chat", long_text(), stream=False)).headers[SOURCE])
        network.passes.clear()
        asked = question("chat", long_text(), stream=False, max_tokens=20)
        late = threads.submit(router.post, *asked)
        wait_until(lambda: prefiller.metric("vllm:nixl_num_kv_expired_reqs_total"))
        network.passes.set()
        right = hear("chat", plain.post(*asked).body)
        assert hear("chat", late.result().body) == hear("chat", router.post(*asked).body) == right
        assert decoder.metric("vllm:nixl_num_failed_transfers_total") == 1


@pytest.mark.parametrize("side", ["prefiller", "decoder"])
def test_nothing_is_handed_over_unless_both_sides_heed_the_lease(cluster, side):
    old = {"checks_lease": False}
    split = Split(cluster, prefiller=old) if side == "prefiller" else Split(cluster, **old)
    split.router.wait_for(split.workers)
    ask = lambda: split.router.post(*question("chat", long_text(), stream=False))  # noqa: E731
    if side == "prefiller":
        wait_until(lambda: record_of(split.router, ask())["failed_moves"])
    else:
        wait_until(lambda: "vLLM 0.35" in str(split.router.workers()[split.decoder.url]))
    assert ask().headers[SOURCE] is None
    assert "do_remote_prefill" not in str(split.decoder.requests())


def test_a_continued_stream_gets_no_second_use_of_the_hand_over(cluster, plain):
    split = Split(cluster)
    split.first_split()
    spare = cluster.add_worker(role="decode")
    split.router.post("/admin/workers", {"url": spare.url})
    split.router.wait_for([spare])
    asked = question("chat", long_text(), stream=True, max_tokens=40)
    home = split.router.post(*asked).headers["x-warmroute-worker"]
    first, second = (spare, split.decoder) if home == spare.url else (split.decoder, spare)
    first.faults(die_after_tokens=10)
    answer = split.router.post(*asked)
    assert hear("chat", answer.body).text == hear("chat", plain.post(*asked).body).text
    assert record_of(split.router, answer)["continuations"] == 1
    assert second.requests()[-1]["body"]["kv_transfer_params"].keys() == {"prompt_token_ids"}


@pytest.mark.parametrize("leg", ["prefiller", "decoder"])
def test_a_hang_up_releases_both_legs(cluster, leg):
    split = Split(cluster, "--keep-alive-interval-s=0.1")
    split.first_split()
    held = getattr(split, leg)
    held.faults(hang=True)
    with split.router.open("POST", *question("chat", long_text(), stream=True)):
        wait_until(held.open_requests)
    held.faults()
    wait_until(lambda: is_idle(split.router, split.workers))


def test_auto_splits_a_long_cold_prompt_and_leaves_its_next_turn(cluster):
    split = Split(cluster, "--prefill-split=auto", time_scale=0.2, prefiller={"time_scale": 0.2})
    split.first_split()
    messages = [{"role": "user", "content": long_text()}]
    first = split.router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 4})
    messages += [first.json()["choices"][0]["message"], {"role": "user", "content": "And?"}]
    second = split.router.post("/v1/chat/completions", {"messages": messages, "max_tokens": 4})
    assert (first.headers[SOURCE], second.headers[SOURCE]) == (split.prefiller.url, None)
    assert cached_tokens(second) > 0.95 * first.json()["usage"]["prompt_tokens"]


def drained_home(cluster):
    """A conversation whose worker has been drained, and the worker that is left."""
    workers = cluster.add_workers(2, peer_pull=True, time_scale=0.2, peer_timeout_s=0.2)
    router = cluster.add_router()
    asked = question("chat", long_text(), stream=False, max_tokens=8, cache_salt="mine")
    first = router.post(*asked)
    home, other = sorted(workers, key=lambda worker: worker.url != first.headers["x-warmroute-worker"])
    wait_until(lambda: router.workers()[home.url]["ranks"][0]["offloaded_blocks"])
    router.post("/admin/workers/drain", {"url": home.url})
    return router, home, other, asked, first


def test_a_drained_worker_hands_its_conversations_over_warm(cluster):
    router, home, other, (path, body), first = drained_home(cluster)
    stranger = router.post(path, body | {"cache_salt": "theirs"})
    assert (stranger.headers[SOURCE], cached_tokens(stranger)) == (None, 0)
    answer = router.post(path, body)
    assert (answer.headers[SOURCE], answer.headers["x-warmroute-worker"]) == (home.url, other.url)
    assert cached_tokens(answer) == int(answer.headers["x-warmroute-predicted-cached-tokens"]) > 4000
    assert answer.json()["choices"] == first.json()["choices"]
    assert record_of(router, answer)["tier_tokens"] == {"peer": cached_tokens(answer)}


def test_a_dead_source_is_not_named(cluster):
    router, home, other, asked, first = drained_home(cluster)
    home.kill()
    cluster.workers.remove(home)
    wait_until(lambda: "connect" in router.workers()[home.url]["reason"])
    answer = router.post(*asked)
    assert (answer.headers[SOURCE], answer.json()["choices"]) == (None, first.json()["choices"])
    assert "remote_kv_source" not in other.requests()[-1]["body"]["kv_transfer_params"]


def test_a_pull_that_brings_nothing_is_told_as_none(cluster):
    router, home, _, asked, first = drained_home(cluster)
    home.faults(hang=True)
    answer = router.post(*asked)
    assert (answer.headers[SOURCE], answer.json()["choices"]) == (None, first.json()["choices"])
    assert "move_failed" in record_of(router, answer)["missed_tokens"]
