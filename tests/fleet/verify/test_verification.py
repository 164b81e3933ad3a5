import json
import logging

import pytest

from tests.support.fleets import Bench, reaches, rounds, until
from tests.support.models import TINY_TEMPLATE
from warmroute.errors import Fault

CHAT = "/v1/chat/completions"


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        yield bench


def edited_model(bench, edit):
    path = bench.other_model() / "tokenizer.json"
    definition = json.loads(path.read_text())
    edit(definition)
    path.write_text(json.dumps(definition))
    return path.parent


def warned(worker, text):
    return any(text in warning for warning in worker.warnings)


async def test_a_stock_worker_is_verified_with_requests_too_short_to_be_cached(bench):
    stock = await bench.stock()
    row = (await bench.judged(stock, "ready")).describe()
    assert (row["render_version"], row["add_on"]) == (bench.renderer.render_version, False)
    assert (row["block_tokens"], row["capacity_blocks"], row["context_tokens"]) == (32, 100, 4096)
    trials = [body for path, _, body in stock.seen if path == CHAT]
    assert [len(body["kv_transfer_params"]["prompt_token_ids"]) for body in trials] == [3, 3]
    await rounds(stock, 12)
    assert stock.count(CHAT) == 2


async def test_a_worker_that_ignores_ids_is_refused_and_looked_at_again(bench):
    stock = await bench.stock()
    stock.honours_ids = False
    worker = await bench.judged(stock, "mismatch")
    assert "ignores the ids" in worker.reason
    assert not bench.scheduler.targets
    stock.honours_ids = True
    await reaches(worker, "ready")


async def test_another_template_is_refused_with_the_first_differing_token(bench):
    stock = await bench.stock(
        bench.other_model(template=TINY_TEMPLATE.replace("Call a tool", "Call the tool"))
    )
    worker = await bench.judged(stock, "mismatch")
    assert " a tool" in worker.reason and " the tool" in worker.reason and "--chat-template" in worker.reason


async def test_two_swapped_ids_are_found_though_no_canary_uses_them(bench):
    def swap(definition):
        vocab = definition["model"]["vocab"]
        vocab["Ġlazy"], vocab["Ġfox"] = vocab["Ġfox"], vocab["Ġlazy"]

    worker = await bench.judged(await bench.stock(edited_model(bench, swap)), "mismatch")
    assert "' fox' for the router and ' lazy' for the worker" in worker.reason


async def test_another_split_of_the_same_text_is_only_a_warning(bench):
    model = edited_model(bench, lambda definition: definition["model"].update(merges=[]))
    assert warned(await bench.judged(await bench.stock(model), "ready"), "splits some text")


async def test_another_render_version_gets_no_request_and_the_refusal_names_both(bench):
    stock = await bench.stock(overrides={"/warmroute/info": {"render_version": "1-abc"}})
    fleet = await bench.fleet(stock)
    worker = await reaches(fleet.workers[stock.url], "mismatch")
    refusal = fleet.refusal()
    assert refusal.fault is Fault.UNAVAILABLE
    assert all(text in refusal.message for text in ("render_version", "1-abc", bench.renderer.render_version))
    assert (stock.count(CHAT), fleet.ready, worker.verdict.render_version) == (0, False, "1-abc")
    stock.overrides["/warmroute/info"] = {"render_version": bench.renderer.render_version}
    await reaches(worker, "ready")


async def test_a_broken_add_on_does_not_pass_for_none(bench):
    worker = await bench.judged(await bench.stock(overrides={"/warmroute/info": 500}), "down")
    assert "/warmroute/info answered 500" in worker.reason


@pytest.mark.parametrize(
    ("absent", "warning"),
    [
        (["/metrics"], "guessed"),
        (["/detokenize"], "only a sample"),
        (["/tokenize", "/detokenize"], "only a sample"),
        (["/health"], "routed by history"),
    ],
)
async def test_a_worker_with_few_routes_is_served_with_a_warning(bench, absent, warning):
    assert warned(
        await bench.judged(await bench.stock(overrides=dict.fromkeys(absent, 404)), "ready"), warning
    )


async def test_a_worker_that_offers_no_proof_is_refused(bench):
    overrides = {"/tokenize": 404, "/detokenize": 404, CHAT: {"usage": {"prompt_tokens": 3}}}
    worker = await bench.judged(await bench.stock(overrides=overrides), "mismatch")
    assert "cannot be verified" in worker.reason


async def test_an_embedding_worker_is_ready(bench):
    worker = await bench.judged(await bench.stock(overrides={CHAT: 404, "/v1/embeddings": {}}), "ready")
    assert not warned(worker, "tool parser")


async def test_a_model_without_a_template_is_ready(bench):
    stock = await bench.stock(overrides={CHAT: 400})
    await bench.judged(stock, "ready", model=str(bench.other_model(template=None)))
    assert stock.count(CHAT) == 0


async def test_missing_and_mixed_parsers_are_reported(bench):
    fleet = await bench.fleet()
    info = {"render_version": bench.renderer.render_version, "tool_parser": "hermes"}
    plain, bare = await bench.stock(overrides={"/warmroute/info": info}), await bench.stock()
    thinking = await bench.stock(overrides={"/warmroute/info": info | {"reasoning_parser": "qwen3"}})
    bare.takes_tools = False
    for stock in (plain, bare, thinking):
        fleet.add(stock.url)
        await reaches(fleet.workers[stock.url], "ready")
    assert [warned(worker, "no tool parser") for worker in fleet.workers.values()] == [False, True, False]
    assert [warned(worker, "no reasoning parser") for worker in fleet.workers.values()] == [
        True,
        False,
        False,
    ]
    assert warned(fleet.workers[plain.url], "mixed tool parsers: hermes, none")
    assert warned(fleet.workers[plain.url], "mixed reasoning parsers: none, qwen3")


async def test_a_model_under_another_name_is_served_until_a_peer_shows_that_it_is_another(bench):
    renamed = await bench.stock(name="chat")
    fleet = await bench.fleet(renamed)
    worker = await reaches(fleet.workers[renamed.url], "ready")
    assert {worker.model_name} == {body["model"] for _, _, body in renamed.seen if body} == {"chat"}
    assert warned(worker, "calls its model 'chat'")
    fleet.add((await bench.stock()).url)
    await reaches(worker, "mismatch")
    assert not worker.targets[0].available


async def test_the_workers_key_is_sent_and_never_shown(bench, caplog):
    caplog.set_level(logging.DEBUG)
    stock = await bench.stock(key="Bearer right-secret")
    fleet = await bench.fleet(stock, worker_api_key="wrong-secret")
    worker = fleet.workers[stock.url]
    await until(lambda: "--worker-api-key" in worker.reason)
    shown = json.dumps(worker.describe()) + fleet.refusal().message
    fleet.reconfigure(bench.settings(stock, worker_api_key="right-secret"))
    await reaches(worker, "ready")
    assert "secret" not in shown + caplog.text
