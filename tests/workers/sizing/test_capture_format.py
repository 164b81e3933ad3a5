"""A capture, from the router's writer to replay's reader."""

import base64
import gzip
import itertools
import json
import operator
import random
import time

import pytest

from tests.support.kv_events import MODEL, prefix_of
from warmroute.errors import SetupError
from warmroute.gateway import capture as capture_module
from warmroute.gateway.capture import Capture
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.job import Job
from warmroute.routing.scheduler import Scheduler
from warmroute_workers.replay.traces import read_trace, trace_settings
from warmroute_workers.replay.workload import block_keys
from warmroute_workers.sim.layouts import parse_layout

BLOCK = 4


def write(path, prompts, *, writers=1, model=MODEL, cached=None, layout=None, **options):
    """Each prompt's number is its count of output tokens, to know it again."""
    scheduler, captures = Scheduler(), [Capture(str(path), **options) for _ in range(writers)]
    for name in "abc":
        scheduler.add_target(name, None, CacheIndex(model, BLOCK, 1001, False, layout=layout))
    for number, prompt in enumerate(prompts, 1):
        lease = scheduler.submit(Job(prefix_of(prompt)), time.monotonic())
        scheduler.release(lease, time.monotonic(), ran=True)
        counts = {"output_tokens": number, "cached_tokens": cached and cached[number - 1]}
        captures[number % writers].record(model, scheduler.targets, lease, **counts)
    for capture in captures:
        capture.close()
    return path


def turns_of(path, **options):
    turns = [turn for conversation in read_trace(path, **options) for turn in conversation.turns]
    return sorted(turns, key=lambda turn: turn.output_tokens)


def common_start(one, other):
    return list(itertools.takewhile(bool, map(operator.eq, one, other)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.jsonl"


@pytest.mark.parametrize("seed", range(6))
def test_prompts_share_exactly_the_blocks_that_they_shared_live(path, seed, monkeypatch):
    """Several writers and a short memory put the same hashes into the file more than once."""
    chance, prompts = random.Random(seed), [[1]]
    monkeypatch.setattr(capture_module, "_REMEMBERED_BLOCKS", chance.choice([200, 10**6]))
    for _ in range(60):
        prompts.append(
            chance.choice(prompts)[: chance.randint(0, 90)]
            + chance.choices([1, 1, 1, 2], k=chance.randint(1, 25))
        )
    turns = turns_of(write(path, prompts, writers=1 + seed % 3))
    assert [turn.prompt_tokens for turn in turns] == list(map(len, prompts))
    keys = [block_keys(turn.pieces, BLOCK).tolist() for turn in turns]
    for one, other in itertools.combinations(range(len(prompts)), 2):
        live = len(common_start(prompts[one], prompts[other])) // BLOCK
        assert len(common_start(keys[one], keys[other])) == live


def test_turns_form_conversations_and_a_reply_that_was_hit_comes_back(path):
    system, a, b = [1] * 8, [2] * 30, [3] * 30
    prompts = [*([[9]] * 9), system + a, system + b, system + a + [4] * 20, system + b + [5] * 20]
    conversations = read_trace(write(path, prompts, cached=[0] * 10 + [8, 44, 36]))
    (first, second), (other, other_second) = [each.turns for each in conversations if len(each.turns) > 1]
    assert [turn.output_tokens for turn in (first, second, other, other_second)] == [10, 12, 11, 13]
    assert block_keys(first.echoed, BLOCK) == block_keys(second.pieces, BLOCK)[:11]
    assert len(block_keys(other.echoed, BLOCK)) == 9


def test_a_turn_costs_what_is_new_and_shows_no_key_of_ours(path):
    prompt = random.Random(0).choices(range(100_000), k=3000)
    _, _, first, second = map(json.loads, write(path, [prompt[:2960], prompt]).read_text().splitlines())
    assert [len(base64.b64decode(line["hashes"])) // 6 for line in (first, second)] == [740, 10]
    key, hashes = prefix_of(prompt).keys(BLOCK)[0], base64.b64decode(first["hashes"])
    assert not any(key.to_bytes(8, order)[2:6] in hashes for order in ("big", "little"))
    assert path.stat().st_mode & 0o077 == 0


def test_it_ends_at_its_bound_with_whole_lines(path, caplog):
    write(path, [[number] * 400 for number in range(50)], max_bytes=5000)
    assert 3500 < path.stat().st_size <= 5000
    assert 2 < len(turns_of(path)) < 50
    assert "ends here" in caplog.text


def test_a_killed_writers_half_line_is_passed_over(path):
    write(path, [[1] * 9, [2] * 9])
    path.write_bytes(path.read_bytes()[:-20])
    assert len(turns_of(path)) == 1
    assert len(turns_of(write(path, [[3] * 9]))) == 2


def test_it_reads_the_same_as_users_save_it(path):
    data, copy = write(path, [[1] * 9, [1] * 19]).read_bytes(), path.with_suffix(".gz")
    copy.write_bytes(gzip.compress(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")))
    assert read_trace(copy) == read_trace(path)
    assert trace_settings(copy).items() >= {"workers": 3, "block_tokens": BLOCK, "cache_tokens": 4000}.items()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format":1', b'"format":2', "format 2"),
        (b'"prompt_tokens":19', b'"prompt_tokens":99', "line 4: Its hashes do not fit"),
        (b'"prompt_tokens":9', b'"prompt_tokens":-9', "line 3: A count"),
        (b'"shares":["', b'"shares":["x', "only at its end"),
        (b'"kind":"fleet"', b'"kind":"fleet\n', "line 2"),
    ],
)
def test_damage_is_named(path, old, new, message):
    path.write_bytes(write(path, [[1] * 9, [1] * 19]).read_bytes().replace(old, new))
    with pytest.raises(SetupError, match=message):
        read_trace(path)


@pytest.mark.parametrize(
    ("text", "block_tokens"),
    [
        ("state,state,full,unit=2", 4),
        ("window=16,full,drafter", 16),
        ("window=6@2,full", 4),
        ("full", 32),
    ],
)
def test_the_layout_comes_back_in_blocks_that_leave_checkpoints_their_size(path, text, block_tokens):
    settings = trace_settings(write(path, [[1] * 4000], layout=parse_layout(text, BLOCK)))
    assert (
        settings.items() >= {"cache_layout": text, "block_tokens": block_tokens, "cache_tokens": 4000}.items()
    )


def test_with_a_match_unit_prompts_share_their_partial_blocks(path):
    layout = parse_layout("state,full,unit=2", BLOCK)
    first, second = turns_of(write(path, [[1] * 11, [1] * 11 + [2] * 9], layout=layout))
    assert len(common_start(block_keys(first.pieces, 2), block_keys(second.pieces, 2))) == 5


def test_one_of_several_models_must_be_named(path):
    write(write(path, [[1] * 9], model="small"), [[1] * 9, [2] * 9], model="large")
    assert len(turns_of(path, model="large")) == 2
    with pytest.raises(SetupError, match="'small', 'large'"):
        read_trace(path)


def test_another_file_is_never_written_to(path):
    path.write_text("my notes")
    for name, message in (
        (path, "not a capture"),
        (path.parent, "not a plain file"),
        (path / "x", "cannot write"),
    ):
        with pytest.raises(SetupError, match=message):
            Capture(str(name))
    assert path.read_text() == "my notes"
