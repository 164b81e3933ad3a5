"""Workers that report no cached tokens, beside the same traffic on workers that do."""

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

NAMES = ("prompt_tokens", "cached_tokens", "estimated_prompt_tokens", "mispredicted_tokens")


def run(cluster, reports):
    worker = cluster.add_worker(addon=False, events=False, reports_cached_tokens=reports)
    database = cluster.folder / f"{reports}.db"
    router = cluster.add_router(f"--database={database}", "--api-key=k", workers=[worker], admin_key="root")
    for minute in (1, 1, 2):
        system = {"role": "system", "content": f"It is 10:0{minute}. " + "Read this with care. " * 100}
        body = {"model": "sim", "messages": [system, {"role": "user", "content": "Hi"}], "max_tokens": 2}
        usage = router.post("/v1/chat/completions", body, {"x-api-key": "k"}).json()["usage"]
        assert ("prompt_tokens_details" in usage) == reports
    wait_until(lambda: router.metric("warmroute_requests_total", status=200) == 3)
    figures = {name: router.metric(f"warmroute_{name}_total") for name in NAMES}
    figures |= {
        each: router.metric("warmroute_missed_tokens_total", cause=each) for each in ("new", "changed")
    }
    router.headers = router.admin_headers
    return figures, router


def test_estimates_are_marked_and_equal_the_counts(tmp_path):
    with Cluster(tiny_model(tmp_path)) as cluster:
        (counted, _), (estimated, router) = run(cluster, True), run(cluster, False)
        assert counted["cached_tokens"] > 300 < counted["changed"] and not counted["estimated_prompt_tokens"]
        assert estimated == counted | {"estimated_prompt_tokens": counted["prompt_tokens"]}
        window = router.get("/admin/status").json()["window"]
        assert window["hit_rate"] == counted["cached_tokens"] / counted["prompt_tokens"]
        assert window["estimated_prompt_tokens"] == counted["prompt_tokens"]
        assert window["exact_prediction_rate"] is None
        assert wait_until(
            lambda: (
                f'"cached_tokens":{counted["cached_tokens"]:.0f},'.encode() in router.get("/admin/usage").body
            )
        )
