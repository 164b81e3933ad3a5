"""Real vLLMs that only rerank or embed: they pass verification, and their results reach the client."""

import pytest

from tests.e2e.test_real_stock import QUIET
from tests.support.cluster import Cluster
from tests.support.real import running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, DOCUMENTS = "What do bees make?", ["Trains run on rails.", "Bees make honey."]


def stock_worker(model):
    command = [vllm_command(), "serve", model, "--host=127.0.0.1", "--dtype=float32", "--enforce-eager"]
    command += ["--gpu-memory-utilization=0.2", "--kv-cache-memory-bytes=128M"]
    return running(lambda port: [*command, f"--port={port}"], 1, QUIET)


def test_batched_embeddings_equal_single_ones():
    model, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        [f"Hive {at} " * (1 + at % 5) for at in range(140)],
    )
    with stock_worker(model) as (worker,), Cluster(model, served_model_name=None) as cluster:
        router = cluster.add_router(workers=[worker])
        rows = router.post("/v1/embeddings", {"model": model, "input": texts}).json()["data"]
        assert [row["index"] for row in rows] == list(range(140))
        for at in 0, 1, 127, 128, 139:
            [single] = worker.post("/v1/embeddings", {"model": model, "input": texts[at]}).json()["data"]
            assert rows[at]["embedding"] == pytest.approx(single["embedding"], abs=1e-4)


def test_rerank_and_score():
    with stock_worker(MODEL) as (worker,), Cluster(MODEL, served_model_name=None) as cluster:
        router = cluster.add_router(workers=[worker])
        for path, body, key, field in (
            ("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS}, "results", "relevance_score"),
            ("/score", {"text_1": QUERY, "text_2": DOCUMENTS}, "data", "score"),
        ):
            ours, its_own = (
                server.post(path, {"model": MODEL, **body}).json() for server in (router, worker)
            )
            scores, its_scores = ({row["index"]: row[field] for row in each[key]} for each in (ours, its_own))
            assert scores == pytest.approx(its_scores, abs=1e-4) and scores[1] > scores[0]
            assert ours["usage"]["prompt_tokens"] == its_own["usage"]["prompt_tokens"]
        refused = router.post("/v1/completions", {"model": MODEL, "prompt": QUERY})
        assert refused.status == 400 and b"does not serve this route" in refused.body
