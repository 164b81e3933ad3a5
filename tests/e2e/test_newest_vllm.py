"""The router and the launcher on the vLLM project's own wheel. test_contract.py has the worker's side."""

import json
import subprocess

import psutil
import pytest

from tests.support import newest_vllm
from tests.support.cluster import WARMROUTE, Cluster
from tests.support.real import BLOCK_TOKENS, empty_caches
from warmroute.settings import RenderSettings, WorkerSettings
from warmroute_workers.vllm import known_flags, launch, parsers
from warmroute_workers.vllm.connectors import Moves
from warmroute_workers.vllm.flags import VllmFlags
from warmroute_workers.vllm.install import Vllm
from warmroute_workers.vllm.launch import ACCEPT_IDS

pytestmark = [pytest.mark.vllm, pytest.mark.newest_vllm]

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def cluster(newest_worker):
    with Cluster(newest_worker.model, served_model_name=None) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def router(cluster, newest_worker):
    return cluster.add_router(workers=[newest_worker])


def chat(server, model, text, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
    answer = server.post(CHAT, body | fields)
    assert answer.status == 200, answer.body
    return answer


def only_rank(router):
    [worker] = router.workers().values()
    return worker["ranks"][0]


def doctor(worker, model):
    command = [*WARMROUTE, "doctor", f"--model={model}", f"--worker={worker.url}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_router_and_doctor_find_nothing_amiss(router, newest_worker):
    assert router.workers()[newest_worker.url]["warnings"] == []
    report = doctor(newest_worker, newest_worker.model).stdout
    assert f"vLLM {newest_vllm.VERSION} serves" in report
    assert f"blocks of {BLOCK_TOKENS} tokens" in report
    assert "its KV events flow" in report
    assert report.endswith("0 faults, 0 warnings.\n"), report


def test_a_long_prompt_runs_packed_as_the_ids_that_the_worker_would_render(router, newest_worker):
    assert newest_worker.get("/warmroute/info").json()["packed_ids"]
    ours, theirs = (
        chat(server, newest_worker.model, "yes" + " yes" * 2000, return_token_ids=True).json()
        for server in (router, newest_worker)
    )
    assert len(ours["prompt_token_ids"]) > 2000  # shorter ones go as JSON
    assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]


def test_events_tell_the_router_of_blocks_that_come_and_go_behind_its_back(router, newest_worker):
    def predicted_and_found(text):
        answer = chat(router, newest_worker.model, text)
        found = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return int(answer.headers["x-warmroute-predicted-cached-tokens"]), found

    def wait_for_blocks(count):
        router.process.wait_until(lambda: only_rank(router)["indexed_blocks"] == count)

    empty_caches([newest_worker])
    wait_for_blocks(0)
    chat(newest_worker, newest_worker.model, "fox" + " fox" * 200)
    wait_for_blocks(6)
    assert predicted_and_found("fox" + " fox" * 200) == (192, 192)
    chat(newest_worker, newest_worker.model, "dog" + " dog" * 2020)  # takes every block
    wait_for_blocks(63)
    assert predicted_and_found("fox" + " fox" * 200) == (0, 0)
    assert only_rank(router)["events"]["bad_frames"] == 0


def test_the_router_reads_the_load_of_others_from_its_metrics(router, newest_worker):
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with newest_worker.open("POST", "/v1/completions", body):
        router.process.wait_until(lambda: only_rank(router)["running"] == 1 and only_rank(router)["kv_usage"])
    router.process.wait_until(lambda: only_rank(router)["running"] == 0)


def test_a_stock_worker_is_ready_or_the_flag_that_it_lacks_is_named(cluster, newest_worker):
    with newest_vllm.stock_worker([newest_worker.model, "--max-model-len=2048"]) as stock:
        router = cluster.add_router(workers=[stock], wait=False)
        report = doctor(stock, newest_worker.model)
        if ACCEPT_IDS not in known_flags.known_flags(newest_vllm.vllm_command()):
            router.wait_for([stock], "ready")
            assert report.returncode == 0, report.stdout
            return
        router.wait_for([stock], "mismatch")
        assert ACCEPT_IDS in router.workers()[stock.url]["reason"]
        assert (report.returncode, ACCEPT_IDS in report.stdout) == (1, True)
        refusal = router.post(CHAT, {"model": cluster.model, "messages": [{"role": "user", "content": "Hi"}]})
        assert refusal.status == 503
        assert ACCEPT_IDS in refusal.json()["error"]["message"]


def test_it_knows_every_flag_that_the_launcher_and_the_deployments_can_give(tmp_path):
    command = newest_vllm.vllm_command()
    in_source, in_help = known_flags._in_source(command), known_flags._in_help(command)
    assert (ACCEPT_IDS in in_source) == (ACCEPT_IDS in in_help)
    render = RenderSettings(model="m", revision="r", tokenizer="t", default_chat_template_kwargs={"a": 1})
    render.trust_remote_code = render.trust_request_chat_template = True
    qwen = {"architectures": ["Qwen3NextForCausalLM"], "layer_types": ["linear_attention", "full_attention"]}
    prepared = launch.prepare(
        Vllm(command, on_cpu=True),
        render,
        WorkerSettings(),
        VllmFlags(["--tensor-parallel-size=1", "--shutdown-timeout=120"]),  # as in Compose and the chart
        model=launch.Model(qwen, "template", parsers.Parsers("hermes", "qwen3")),
        folder=tmp_path,
        known_flags=in_source,
        moves=Moves(cpu_tier_gib=1),
    )
    assert "--prefix-match-unit" in prepared.flags.names
    assert set(prepared.flags.names) - in_help == set()


def test_it_listens_on_loopback_alone(newest_worker):
    family = psutil.Process(newest_worker.process.pid).children(recursive=True)
    sockets = [each for member in family for each in member.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_it_has_every_parser_that_the_launcher_can_choose():
    program = """
import json
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
print(json.dumps([ToolParserManager.list_registered(), ReasoningParserManager.list_registered()]))
"""
    printed = subprocess.check_output([newest_vllm.python_command(), "-c", program], text=True)
    tool_parsers, reasoning_parsers = json.loads(printed.splitlines()[-1])
    ours = [row[2] for row in (*parsers._BY_CALL, *parsers._BY_SOURCE)]
    if newest_vllm.IS_PINNED:  # an older vLLM lacks the parsers of the models that it cannot run
        ours += parsers._BY_MODEL_TYPE.values()
    assert {each.tools for each in ours} <= set(tool_parsers)
    assert {each.reasoning for each in ours} <= {None, *reasoning_parsers}
