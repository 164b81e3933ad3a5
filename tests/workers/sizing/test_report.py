"""`warmroute report`, and the stretch of long traffic that it and `plan` simulate."""

import base64
import json
from xml.etree import ElementTree

import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.workers.sizing.test_plan import invoke
from warmroute_workers.cli import plan
from warmroute_workers.replay.workload import Conversation, Turn
from warmroute_workers.sizing import stretch
from warmroute_workers.sizing.stretch import busiest_stretch


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture(path, *, agents=5, cache_tokens=400_000, shares_history=True, **fields):
    """Agents that each add 4,096 tokens in each of 8 turns, on two workers."""
    fleet = {"kind": "fleet", "model": "m", "workers": 2, "prefill_workers": 0, "cpu_tier_tokens": 0}
    lines = [
        {"kind": "warmroute-capture", "format": 1},
        fleet | {"block_tokens": 512, "cache_tokens": cache_tokens},
    ]
    for turn in range(8):
        for agent in range(agents):
            blocks, stream = 8 * (turn + 1), agent if shares_history else len(lines)
            hashes = b"".join((stream << 16 | block).to_bytes(6) for block in range(blocks))
            sizes = {"prompt_tokens": 512 * blocks + 9, "output_tokens": 20, "cached_tokens": 4096 * turn}
            times = {"start_unix_s": 20 * turn + 1.5 * agent, "duration_s": 0.33}
            line = {"kind": "request", "id": str(len(lines)), "model": "m", "block_tokens": 512}
            lines.append(line | sizes | times | {"hashes": base64.b64encode(hashes).decode()} | fields)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def as_json(*arguments):
    done = invoke("report", *arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_report_has_replays_figures_and_a_page_that_needs_nothing_else(tmp_path):
    path = capture(tmp_path / "<b>.jsonl")
    policies = as_json(path)["policies"]
    replayed = json.loads(invoke("replay", path, "--policy=warmroute,round_robin", "--json").stdout)
    assert {name: policies[name] for name in replayed} == replayed
    assert not list(tmp_path.glob("*.html"))
    # By hand: 40 times 4,096 tokens, each of which attends to 16,384 on average.
    assert policies["warmroute"]["prefill_s"] == pytest.approx(
        40 * 4096 * (2.4e-5 + 16_384 * 9e-10), rel=0.05
    )

    text, page = invoke("report", path).stdout, (tmp_path / "report.html").read_text()
    saved = 1 - policies["warmroute"]["prefill_s"] / policies["round_robin"]["prefill_s"]
    assert saved > 0.4
    for said in (
        f"{saved:.0%} less than round robin",
        "A tie with the best rival",
        "came near",
        "Nothing stands out",
    ):
        assert said in text and said in page
    assert "&lt;b&gt;.jsonl" in page
    assert not any(word in page for word in ("src=", "href=", "url(", "<script"))
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    widths = [float(bar.get("width")[:-1]) for bar in chart.iter("rect")]
    assert widths[:2] == pytest.approx([100 * (1 - saved), 100], abs=0.01)


def test_a_tie_and_a_replay_that_is_far_off_are_said_plainly(tmp_path):
    text = invoke("report", capture(tmp_path / "t", shares_history=False)).stdout
    assert "A tie with round robin" in text.splitlines()[0]
    assert "far off" in text and "hit 0.0% against 77.7% recorded" in text
    assert "recorded a hit rate of 77.7%" in invoke("replay", tmp_path / "t").stdout


def test_a_tier_is_worth_what_replay_says(tmp_path):
    path = capture(tmp_path / "t", agents=12, cache_tokens=100_000)
    found = as_json(path)
    after = json.loads(invoke("replay", path, "--cpu-tier-tokens=200000", "--json").stdout)["warmroute"]
    assert found["steps"][0]["name"] == "cpu_tier"
    assert (
        found["steps"][0]["prefill_s"] == found["policies"]["warmroute"]["prefill_s"] - after["prefill_s"] > 0
    )


def test_workers_that_report_no_cached_tokens_have_no_recorded_hit_rate(tmp_path):
    assert as_json(capture(tmp_path / "t", cached_tokens=None))["recorded"]["hit_rate"] is None


def test_a_real_capture_shows_the_edit_that_costs_most(tmp_path):
    def text(word):
        return " ".join(f"{word}{number}" for number in range(60))

    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        cluster.add_worker()
        router = cluster.add_router(f"--capture={tmp_path / 'c'}")
        messages = [{"role": "system", "content": text("rule")}]
        for turn in range(4):
            messages.append({"role": "user", "content": text(f"ask{turn}")})
            if turn == 3:
                messages[3] = {"role": "user", "content": "cleared"}
            body = {"model": cluster.model, "messages": messages, "max_tokens": 2}
            assert router.post("/v1/chat/completions", body).status == 200
            messages.append({"role": "assistant", "content": f"Reply {turn}."})
        assert router.process.terminate() == 0
    [step] = [each for each in as_json(tmp_path / "c")["steps"] if each["name"].startswith("changed")]
    assert step["name"] == "changed_user" and step["prefill_s"] > 0


def test_the_busiest_stretch_cuts_conversations_and_keeps_their_times(monkeypatch):
    slow = Conversation(0, [Turn(((100 + n, 1),), 0, 100.0) for n in range(30)])
    small = [Conversation(10 + 10 * n, [Turn(((5, 2),), 0)]) for n in range(10)]
    large = [Conversation(1010 + 20 * n, [Turn(((5000, 2),), 0)]) for n in range(10)]
    assert busiest_stretch([slow, *small, *large]) is None
    monkeypatch.setattr(stretch, "_MOST_REQUESTS", 11)
    found = busiest_stretch([slow, *small, *large])
    assert (found.start_s, found.duration_s) == (1010, 190)
    turns = [(each.start_s, each.turns[0].prompt_tokens) for each in found.conversations]
    assert turns == sorted([(90, 111), *((20 * n, 5000) for n in range(10))])


@pytest.mark.parametrize("command", [["plan", "--ttft-p95-s=5"], ["report"]])
def test_long_traffic_is_cut_with_a_note_unless_requests_are_given(tmp_path, monkeypatch, command):
    path = capture(tmp_path / "t")
    monkeypatch.setattr(stretch, "_MOST_REQUESTS", 20)
    cut, whole = invoke(*command, path), invoke(*command, path, "--requests=1000")
    assert cut.exit_code == whole.exit_code == 0
    assert "Only the busiest" in cut.output and "Only the busiest" not in whole.output


@pytest.mark.parametrize(("most_requests", "is_whole"), [(40, True), (39, False)])
def test_plans_main_answer_has_all_the_traffic_up_to_a_limit(tmp_path, monkeypatch, most_requests, is_whole):
    monkeypatch.setattr(stretch, "_MOST_REQUESTS", 20)
    monkeypatch.setattr(plan, "_MOST_WHOLE_REQUESTS", most_requests)
    cases = json.loads(invoke("plan", capture(tmp_path / "t"), "--ttft-p95-s=5", "--json").stdout)["cases"]
    assert [case["runs"][0]["requests"] == 40 for case in cases[:2]] == [is_whole, False]


def test_plan_only_bounds_the_double_of_much_traffic(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_DOUBLED_REQUESTS", 20)
    arguments = "plan", capture(tmp_path / "t"), "--ttft-p95-s=5", "--chart=plan.svg"
    assert invoke(*arguments).stdout.count("at most 2") == 2
    cases = json.loads(invoke(*arguments, "--json").stdout)["cases"]
    assert [(case["workers"], bool(case["runs"])) for case in cases] == [(1, True)] * 2 + [(2, False)] * 2
