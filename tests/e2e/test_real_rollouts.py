"""What a session records, against a teacher-forced pass on real vLLM with real weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.real import REAL_MODEL
from tests.support.rollouts import GENERATE, open_session, rollout, traces_of

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

# On a GPU the model has 16 bits, in which a prefill and a decode step round differently.
TOLERANCE = 0.25 if shutil.which("nvidia-smi") else 1e-3


@pytest.fixture(scope="module")
def worker(real_workers):
    return real_workers[0]


@pytest.fixture(scope="module")
def router(worker):
    with Cluster(REAL_MODEL, served_model_name=None) as cluster:
        yield cluster.add_router(workers=[worker])


def teacher_forced(worker, prompt_ids, sampled_ids):
    body = {"prompt": prompt_ids + sampled_ids, "max_tokens": 1, "prompt_logprobs": 0}
    scores = worker.post("/v1/completions", body).json()["choices"][0]["prompt_logprobs"][len(prompt_ids) :]
    return [score[str(each)]["logprob"] for score, each in zip(scores, sampled_ids, strict=True)]


def test_recorded_logprobs_are_those_of_the_recorded_ids(router, worker):
    session = open_session(router, sampling_params={"temperature": 1.3, "seed": 5, "max_tokens": 12})
    messages = []
    for question in "Name a colour.", "Name a fruit.", "And a city?":
        messages.append({"role": "user", "content": question})
        answer = router.post(
            f"{session}/v1/messages", {"model": REAL_MODEL, "messages": messages, "max_tokens": 99}
        )
        messages.append({"role": "assistant", "content": answer.json()["content"]})
    traces = traces_of(router, session)
    assert [each["parent_trace_id"] for each in traces] == [None, *(each["trace_id"] for each in traces[:2])]
    for trace in traces:
        prompt_ids, sampled_ids = trace["prompt_token_ids"], trace["completion_token_ids"]
        expected = teacher_forced(worker, prompt_ids, sampled_ids)
        assert trace["logprobs"] == pytest.approx(expected, abs=TOLERANCE)
        assert trace["logprobs"] != pytest.approx(
            teacher_forced(worker, prompt_ids[:-1], sampled_ids), abs=TOLERANCE
        )


def test_an_abort_keeps_the_tokens_and_a_pause_is_seen(router, worker):
    before = worker.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(router.post, GENERATE, rollout(range(100, 120), 1500))
        wait_until(lambda: worker.metric("vllm:generation_tokens_total") > before + 2)
        try:
            worker.post("/pause?mode=abort")
            [choice] = pending.result().json()["choices"]
            router.wait_for([worker], "paused")
        finally:
            worker.post("/resume")
    assert choice["finish_reason"] == "abort"
    assert 2 < len(choice["token_ids"]) < 1500
    router.wait_for([worker])
