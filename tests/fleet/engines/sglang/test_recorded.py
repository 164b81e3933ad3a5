"""The SGLang engine against what real SGLang answered. record.py made the recording."""

import json

import msgspec
import pytest

from tests.fleet.engines.sglang.record import ASKS, RECORDING, ask
from tests.support.engines import engine
from tests.support.fleets import Bench
from tests.support.real import REAL_MODEL
from tests.support.stock import StockWorker
from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.address import EventSource, parse_address
from warmroute.fleet.client.probe import Answer
from warmroute.fleet.engines.detect import read_info
from warmroute.fleet.engines.info import Parsers
from warmroute.fleet.engines.sglang.info import LOAD_METRICS
from warmroute.fleet.reply_reader import ReplyReader
from warmroute.request import PlainPrompts, WorkerRoute
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import KeyCache, root_key
from warmroute.settings import RenderSettings

RECORDED = json.loads(RECORDING.read_text())
SGLANG = engine("SGLang", vocabulary_size=49152, priority_sign=-1, parsers=Parsers("hermes", None))
ADDRESS = parse_address("http://127.0.0.1:18780")


def body(asked, sglang=SGLANG):
    return json.loads(b"".join(sglang.write(asked).body))


async def read(name):
    """The outcome of a recorded reply, and its chunks."""
    chunks, exchange = [], RECORDED[name]
    reader = ReplyReader(SGLANG, 1, chunks.extend if ASKS[name].is_streamed else None)
    reader.on_body(exchange["status"], exchange["reply"].encode())
    reader.on_end(exchange["status"])
    return await reader.outcome or reader.usage, [chunk for _, chunk in chunks]


@pytest.mark.parametrize("name", ASKS)
def test_requests_are_still_those_that_it_was_sent(name):
    assert body(ASKS[name]) == RECORDED[name]["request"]


async def test_its_facts():
    class Pages:
        address = ADDRESS

        async def ask(self, path, **_):
            page = RECORDED[path]
            return Answer(path, 200, (page if isinstance(page, str) else json.dumps(page)).encode())

    info = await read_info(Pages(), RenderSettings(model=REAL_MODEL), None)
    assert (info.engine, info.engine_version, info.model.context_tokens) == ("SGLang", "0.5.23", 512)
    assert (info.cache.block_tokens, info.cache.capacity_blocks, info.max_sequences) == (16, 64, 4)
    assert info.ranks == {0: EventSource("tcp://127.0.0.1:18781", "tcp://127.0.0.1:18782", "kv")}
    assert (info.priority_sign, info.parsers) == (-1, Parsers("hermes", None))


def test_its_load_counts_each_request_once():
    page = RECORDED["/metrics"].replace("} 0.0", "} 2.0").encode()
    ((rank, load),) = LOAD_METRICS.read(page).items()
    assert (rank, load.running, load.waiting) == (0, 2, 2) and load.generated_tokens > 0


async def test_its_events_alone_predict_each_hit_that_it_reported():
    index, hits = CacheIndex("m", 16, 64, True, reserved_blocks=0), []
    for name, asked in ASKS.items():
        usage, _ = await read(name)
        if not isinstance(usage, Exception):
            prefix = KeyCache().prefix(root_key("m", None, asked.salt), asked.prompt.ids)
            hits.append((usage.prompt_tokens, index.cached_tokens(prefix)))
            assert hits[-1] == (len(asked.prompt.ids), usage.cached_tokens)
        for payload in RECORDED[name]["events"]:
            index.apply(SGLANG.decode_events(bytes.fromhex(payload)).events, 0.0)
    assert [cached for _, cached in hits] == [0, 64, 48, 0, 64, 128, 0]
    index.apply(SGLANG.decode_events(bytes.fromhex(RECORDED["flush"]["events"][0])).events, 0.0)
    assert index.block_count == 0


async def test_its_stop_string_is_read():
    _, chunks = await read("stopped")
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == ("stop", ",")


@pytest.mark.parametrize(
    ("name", "tokens"), [("past-the-context", 600), ("no-room", 500), ("past-the-scheduler", 510)]
)
async def test_each_of_its_words_for_a_long_prompt_is_an_overflow(name, tokens):
    error, _ = await read(name)
    assert isinstance(error, ContextOverflowError) and error.prompt_tokens == tokens


def test_a_client_cannot_reach_its_own_fields():
    own = {"input_ids": [10**6], "lora_path": "/x", "bootstrap_host": "h", "rid": "r", "extra_key": "k"}
    assert body(ask("cold", stop_ids=[2], options=own)) == RECORDED["cold"]["request"]


@pytest.mark.parametrize(
    "options", [{"bad_words": ["a"]}, {"prompt_logprobs": 0}, {"structured_outputs": {"x": 1}}]
)
def test_an_option_that_it_would_ignore_is_refused(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        body(ask("", options=options))


def test_tools_are_refused_without_a_parser_since_calls_would_come_as_text():
    asked = ask("", [1])
    asked.prompt.worker_fields["tools"] = [{"type": "function", "function": {"name": "f"}}]
    with pytest.raises(RequestError, match="tool parser"):
        body(asked, engine("SGLang", parsers=Parsers(None, None)))


def test_no_id_without_a_row_in_the_model_is_sent():
    narrow = engine("SGLang", vocabulary_size=100, config={"text_config": {"vocab_size": 90}})
    raw = ask("", [100], WorkerRoute.COMPLETIONS)
    raw.request = msgspec.structs.replace(raw.request, input=PlainPrompts(prompts=[[100]]))
    strays = [(ask("", [1, 90]), narrow), (ask("", [1], options={"logit_bias": {"90": 1}}), narrow)]
    for asked, sglang in [*strays, (raw, engine("SGLang"))]:
        with pytest.raises(RequestError, match="outside"):
            body(asked, sglang)
    assert body(ask("", [89]), narrow)["input_ids"] == [89]


class StandIn(StockWorker):
    """Answers the probes in the shapes that test_real.py has seen work."""

    async def _route_v1_models(self, request, body):
        return {"data": [RECORDED["/v1/models"]["data"][0] | {"id": self.name, "root": self.name}]}

    async def _route_server_info(self, request, body):
        return RECORDED["/server_info"] | {"kv_events": None}

    async def _route_detokenize(self, request, body):
        skips = body.get("skip_special_tokens", True)
        return {"text": self.tokenizer.decode(body["tokens"], skip_special_tokens=skips)}

    async def _route_v1_chat_completions(self, request, body):
        reply = await self._generate(request, (self.honours_ids and body["input_ids"]) or self._render(body))
        return {"usage": reply.pop("usage"), "choices": [reply]}


@pytest.mark.parametrize(("honours_ids", "state"), [(True, "ready"), (False, "mismatch")])
async def test_a_fleet_detects_and_verifies_it(tmp_path, honours_ids, state):
    async with Bench(tmp_path) as bench:
        stand_in = await StandIn(bench.model).start()
        bench.push_async_callback(stand_in.stop)
        stand_in.honours_ids = honours_ids
        worker = await bench.judged(stand_in, state)
        assert worker.describe()["engine"] == "SGLang" and honours_ids != ("input_ids" in worker.reason)
