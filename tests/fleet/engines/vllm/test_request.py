import json
import struct
import time
from array import array

import msgspec
import pytest

from tests.support import engines
from warmroute.fleet.engines.info import AddOn, Parsers
from warmroute.fleet.engines.worker_request import PrefillLeg, Pull, WorkerRequest
from warmroute.request import Conversation, Prompt, PromptMode, Request, WorkerRoute
from warmroute_workers.vllm import addon

HELD = {"do_remote_prefill": True, "remote_block_ids": [[4, 5]], "remote_host": "a", "of_a_later_release": 1}
HELD["remote_blocks_expiry_time"] = 1234.5


def engine(**told):
    return engines.engine(
        "vLLM", add_on=AddOn("r", hand_over_lease_s=30), **{"engine_version": "0.32.0", **told}
    )


def ask(ids=(1, 2, 3), route=WorkerRoute.CHAT, mode=PromptMode.IDS, options=(), n=1, **changes):
    request = Request(
        route=route, model=None, input=Conversation(messages=[]), options=dict(options), choice_count=n
    )
    prompt = Prompt(mode=mode, ids=array("I", ids), ids_json=json.dumps(ids).encode())
    return WorkerRequest(request=request, prompt=prompt, model_name="m", request_id="r", **changes)


def body(call):
    return json.loads(b"".join(call.body))


def hand_over():
    leg = ask(salt="s", kv_move=PrefillLeg())
    return engine().read_hand_over(leg, json.dumps({"kv_transfer_params": HELD}).encode())


@pytest.mark.parametrize(("sign", "sent"), [(1, [-1, None, 1]), (0, [None, None, None])])
def test_priority_is_sent_only_where_the_policy_takes_it(sign, sent):
    calls = [engine(priority_sign=sign).write(ask(priority=priority)) for priority in range(3)]
    assert [body(call).get("priority") for call in calls] == sent


@pytest.mark.parametrize(
    ("version", "options", "interval"),
    [("0.32.0+cpu", {}, 4), ("1.0.0", {"stream_interval": 2}, 2), ("0.27.1", {}, 1), (None, {}, 1)],
)
def test_the_stream_interval_in_force(version, options, interval):
    call = engine(engine_version=version, parsers=Parsers(None, None)).write(
        ask(options=options, stream_interval=4)
    )
    assert (body(call).get("stream_interval", 1), call.tokens_per_event) == (interval, interval)


@pytest.mark.parametrize(
    ("parsers", "interval"), [(Parsers(None, "qwen3"), 4), (Parsers(None, "olmo3"), 1), (None, 1)]
)
def test_a_chat_gets_our_interval_only_where_the_reasoning_parser_bears_it(parsers, interval):
    routes = WorkerRoute.CHAT, WorkerRoute.COMPLETIONS
    calls = [engine(parsers=parsers).write(ask(route=route, stream_interval=4)) for route in routes]
    assert [body(call).get("stream_interval", 1) for call in calls] == [interval, 4]


@pytest.mark.parametrize(
    ("parsers", "interval"), [(Parsers("hermes", None), 4), (Parsers("deepseek_v3", None), 1), (None, 1)]
)
def test_a_request_with_tools_gets_our_interval_only_where_the_parser_bears_it(parsers, interval):
    asked = ask(stream_interval=4)
    asked.prompt.worker_fields["tools"] = [{"type": "function"}]
    call = engine(parsers=parsers).write(asked)
    assert (body(call).get("stream_interval", 1), call.tokens_per_event) == (interval, interval)


@pytest.mark.parametrize(
    ("count", "route", "offered", "is_packed"),
    [
        (2000, WorkerRoute.CHAT, True, True),
        (1999, WorkerRoute.CHAT, True, False),
        (2000, WorkerRoute.COMPLETIONS, True, False),
        (2000, WorkerRoute.CHAT, None, False),
    ],
)
def test_long_prompts_are_packed_for_an_add_on_that_takes_them(count, route, offered, is_packed):
    ids = tuple(range(count))
    call = engines.engine("vLLM", add_on=AddOn("r", packed_ids=offered)).write(ask(ids, route))
    sent, head = b"".join(call.body), struct.pack(f"<{count}I", *ids) if is_packed else b""
    assert call.headers.get(addon.PACKED_IDS_HEADER) == (str(count) if is_packed else None)
    fields = json.loads(sent.removeprefix(head))
    told = fields.get("prompt") or fields["kv_transfer_params"]["prompt_token_ids"]
    assert told == (addon.PACKED if is_packed else list(ids))


def test_each_pull_has_an_id_of_its_own_beside_the_prompt():
    first, second = (body(engine().write(ask(kv_move=Pull("h", 7))))["kv_transfer_params"] for _ in range(2))
    assert first["prompt_token_ids"] == [1, 2, 3]
    assert first["remote_kv_source"].pop("kv_request_id") != second["remote_kv_source"]["kv_request_id"]
    assert first["remote_kv_source"] == {"remote_host": "h", "remote_port": 7}


def test_a_prompt_that_the_worker_renders_is_never_moved():
    call = engine().write(ask(mode=PromptMode.WORKER, kv_move=Pull("h", 7)))
    assert not call.moves_kv and "kv_transfer_params" not in body(call)


def test_a_prefill_leg_is_one_unstreamed_token_whatever_the_client_asked():
    leg = ask(route=WorkerRoute.COMPLETIONS, options={"min_tokens": 9}, salt="s", kv_move=PrefillLeg())
    assert body(engine().write(leg)) == {
        "model": "m",
        "cache_salt": "s",
        "max_tokens": 1,
        "prompt": [1, 2, 3],
        "kv_transfer_params": {"do_remote_decode": True},
    }


def test_a_hand_over_is_relayed_whole_and_once():
    second_leg = ask(salt="s", kv_move=hand_over())
    first, again = engine().write(second_leg), engine().write(second_leg)
    assert (first.moves_kv, body(first)["kv_transfer_params"]) == (
        True,
        HELD | {"prompt_token_ids": [1, 2, 3]},
    )
    assert (again.moves_kv, body(again)["kv_transfer_params"]) == (False, {"prompt_token_ids": [1, 2, 3]})


@pytest.mark.parametrize(
    "other", [{"ids": (1, 2, 4)}, {"ids": (1, 2, 3, 4)}, {"salt": None}, {"adapter": "blue"}, {"n": 2}]
)
def test_a_hand_over_is_left_out_for_any_other_prompt(other):
    call = engine().write(ask(**{"salt": "s", **other}, kv_move=hand_over()))
    assert not call.moves_kv and list(body(call)["kv_transfer_params"]) == ["prompt_token_ids"]


def test_a_hand_over_is_left_out_after_half_its_lease():
    held = hand_over()
    assert held.usable_until <= time.monotonic() + 15
    late = msgspec.structs.replace(held, usable_until=time.monotonic())
    assert not engine().write(ask(salt="s", kv_move=late)).moves_kv


@pytest.mark.parametrize("reply", [b"", b"{}", b'{"kv_transfer_params": {"do_remote_prefill": true}}', b"[]"])
def test_a_reply_that_holds_no_hand_over(reply):
    assert engine().read_hand_over(ask(), reply) is None


def test_large_images_are_pieces_of_their_own_and_the_body_is_the_same():
    def image(letter, count):
        return {"type": "image_url", "image_url": {"url": "data:," + letter * count}}

    text = {"type": "text", "text": "\0 and \\u0000"}
    contents = [
        [image("a", 1 << 20), text, image("b", 9), image("c", 1 << 20)],
        "\0",
        [image("d", 1 << 20)],
        [],
    ]
    outgoing = ask(mode=PromptMode.WORKER)
    outgoing.prompt.worker_fields = {"messages": [{"role": "user", "content": each} for each in contents]}
    call = engine().write(outgoing)
    assert [message["content"] for message in body(call)["messages"]] == contents
    assert max(map(len, call.body)) < 1.1 * (1 << 20)
