"""Reading traces, and the generated workloads."""

import gzip
import json
import lzma

import pytest

from tests.support.scheduling import Watched
from tests.support.shared import shared_path
from warmroute.errors import SetupError
from warmroute_workers.replay.generated import GENERATORS
from warmroute_workers.replay.text import prompt_text
from warmroute_workers.replay.traces import read_trace
from warmroute_workers.replay.workload import Conversation, Turn, block_keys, count_turns, reshape


def mooncake(timestamp=0, input_length=1500, hash_ids=(0, 1, 2), **fields):
    record = {"timestamp": timestamp, "input_length": input_length, "output_length": 5, "hash_ids": hash_ids}
    return json.dumps(record | fields)


def weka(*requests, **fields):
    return json.dumps({"block_size": 64, "requests": requests, **fields})


def turn(blocks, **fields):
    return {"in": 64 * blocks + 10, "out": 5, "hash_runs": [[1, blocks]], **fields}


def read(tmp_path, *lines):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(lines))
    return read_trace(path)


def shared_tokens(one, other):
    return 16 * len(set(block_keys(one.pieces, 16)) & set(block_keys(other.pieces, 16)))


def test_mooncake_requests_share_their_common_blocks_and_are_sorted(tmp_path):
    lines = mooncake(7000, hash_ids=[0, 1, 9]), "", mooncake(5000), mooncake(8000, hash_ids=[5, 6, 7])
    conversations = read(tmp_path, *lines)
    assert [each.start_s for each in conversations] == [0, 2, 3]
    first, second, third = [each.turns[0] for each in conversations]
    assert (first.prompt_tokens, shared_tokens(first, second), shared_tokens(first, third)) == (1500, 1024, 0)


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".xz", lzma.compress)])
def test_compressed_traces_are_read_and_cut_ones_refused(tmp_path, suffix, pack):
    path, packed = tmp_path / f"trace.jsonl{suffix}", pack(mooncake().encode())
    path.write_bytes(packed)
    assert count_turns(read_trace(path)) == 1
    path.write_bytes(packed[:-12])
    with pytest.raises(SetupError, match="Cannot read"):
        read_trace(path)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("line", [mooncake(), weka(turn(10), turn(12))])
def test_one_array_with_floats_for_counts_is_read_as_data_frames_write_it(tmp_path, line, indent):
    clean, record = read(tmp_path, line, line), json.loads(line, parse_int=float)
    assert read(tmp_path, "", json.dumps([record, record], indent=indent)) == clean
    with pytest.raises(SetupError, match="entry 2: "):
        read(tmp_path, json.dumps([record, {}], indent=indent))
    with pytest.raises(SetupError, match=r"Cannot read .* truncated"):
        read(tmp_path, json.dumps([record], indent=indent)[:-1])


def test_weka_conversations_share_only_the_preamble(tmp_path):
    line = weka(turn(10), turn(12, think_time=3.0), tool_tokens=100, system_tokens=28)
    one, other = read(tmp_path, line, line)
    assert shared_tokens(*one.turns) == 640
    assert shared_tokens(one.turns[0], other.turns[0]) == 128
    assert one.turns[1].pause_s == 3.0


def test_weka_pauses_leave_out_streamed_twins_and_replies_that_were_not_timed(tmp_path):
    line = weka(
        turn(1, t=0, type="n", api_time=6.0, think_time=0.0),
        turn(2, t=15, type="n", api_time=8.0, think_time=9.0),
        turn(3, t=57, type="s", think_time=34.0, out=110),
        turn(4, t=71, type="s", think_time=48.0, api_time=4.0),
        turn(5, t=80, type="n", think_time=5.0, api_time=7.0),
    )
    assert [each.pause_s for each in read(tmp_path, line)[0].turns[1:]] == [1.0, 34.0, 10.0, 0.2]


@pytest.mark.parametrize(("runs", "hit_tokens"), [([[1, 64]], 3072), ([[1, 8], [90, 56]], 512)])
def test_a_reply_is_hit_unless_the_history_before_it_changed(tmp_path, runs, hit_tokens):
    simulation = Watched(read(tmp_path, weka(turn(16, out=2100), turn(64, hash_runs=runs))), 1)
    simulation.run()
    assert simulation.timings[1].cached_tokens == hit_tokens


def test_weka_is_also_read_as_published_with_subagents(tmp_path):
    first = {"t": 0, "in": 200, "out": 5, "hash_ids": [1, 2, 3], "api_time": 2.0}
    subagent = {"type": "subagent", "requests": [{"t": 6, "in": 70, "out": 1, "hash_ids": [9]}]}
    (tmp_path / "one.json").write_text(json.dumps({"requests": [first, subagent]}, indent=2))
    for path in tmp_path, tmp_path / "one.json":
        [conversation] = read_trace(path)
        assert [(each.prompt_tokens, each.pause_s) for each in conversation.turns] == [(200, 0.2), (70, 4)]


def test_subagents_that_ran_at_once_do_so_again_and_their_parent_waits(tmp_path):
    def subagent(start_s, block):
        requests = [{"t": 0, "in": 70, "out": 1000, "hash_ids": [block]}]
        return {"type": "subagent", "t": start_s, "duration_ms": 5000, "requests": requests}

    parent = {"t": 0, "in": 200, "out": 5, "hash_ids": [1, 2, 3], "stop": "tool_use", "think_time": 0}
    entries = [parent, subagent(1, 7), subagent(3, 8), subagent(20, 9), parent | {"stop": "end_turn"}]
    (path := tmp_path / "one.jsonl").write_text(json.dumps({"requests": entries}))
    assert len(read_trace(path)[0].turns) == 5

    [conversation] = traffic = read_trace(path, fan_out=True)
    assert [each.finish_reason for each in conversation.turns] == ["tool_calls", None, "stop"]
    simulation = Watched(traffic)
    assert simulation.run().requests == count_turns(traffic) == 5
    _, first_s, second_s, third_s, _ = [time_s for time_s, _, _ in simulation.sent]
    assert second_s - first_s == pytest.approx(2)
    assert third_s - second_s > 6  # a reply of 1,000 tokens


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (mooncake(), "{"),
        (mooncake(), "[]"),
        (mooncake(), '{"timestamp": 1}'),
        (mooncake(), mooncake(input_length=-1)),
        (mooncake(), mooncake(timestamp="inf")),
        (weka(turn(1)), weka(turn(1, think_time="nan"))),
        (mooncake(), mooncake(input_length=1500.5)),
        (mooncake(), mooncake(timestamp="noon")),
        (mooncake(), mooncake(input_length=600)),
        (mooncake(), weka(turn(1))),
        (weka(turn(1)), weka({"in": 100})),
        (weka(turn(1)), weka(turn(1), block_size=0)),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, good, bad):
    with pytest.raises(SetupError, match=r"trace\.jsonl, line 3: "):
        read(tmp_path, good, "", bad, good)


def test_an_empty_trace_is_refused(tmp_path):
    with pytest.raises(SetupError, match="holds no requests"):
        read(tmp_path, "")


@pytest.mark.parametrize(
    ("name", "conversations"), [("mooncake_conversation", 12_031), ("weka_claude_code", 710)]
)
def test_the_public_traces_are_read_whole(name, conversations):
    assert len(read_trace(shared_path(f"routing/traces/{name}.jsonl.xz"))) == conversations


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generated_workload_follows_its_seed(name):
    generate = GENERATORS[name]
    assert count_turns(generate(50, 1)) == 50
    assert generate(50, 1) == generate(50, 1) != generate(50, 2)


def test_reshaping_drops_long_turns_cuts_pauses_and_shrinks():
    turns = [Turn(((tokens, 1),), 10, 100.0) for tokens in (1000, 9000, 2000, 3000)]
    [kept], dropped = reshape(
        [Conversation(0, turns)], shrink=10, context_tokens=500, max_pause_s=20, max_requests=2
    )
    assert (kept.turns, dropped) == ([Turn(((100, 1),), 1, 20), Turn(((200, 1),), 1, 20)], 1)


def test_a_turn_waits_for_the_reply_before_it_and_for_its_pause():
    simulation = Watched([Conversation(0, [Turn(((5000, 1),), 300), Turn(((6000, 1),), 1, 7.0)])])
    summary = simulation.run()
    assert simulation.sent[1][0] == pytest.approx(simulation.timings[0].e2e_s + 7)
    assert summary.hit_rate == 4608 / 11_000


def test_a_refused_request_is_sent_again_and_its_wait_counts():
    simulation = Watched([Conversation(0, [Turn(((60_000, each),), 1)]) for each in (1, 2, 3)], 1)
    simulation.router.schedulers[0].max_queue_length = 1
    summary = simulation.run()
    assert summary.refusals > 0
    assert summary.ttft_p99_s == summary.duration_s


def test_live_prompts_share_text_where_the_trace_shares_tokens():
    one, other = [prompt_text(Turn(((50, 1), (80, stream)), 1), "run").split() for stream in (2, 3)]
    assert len(one) == 80
    assert one[:50] == other[:50]
    assert one[50:54] != other[50:54]
