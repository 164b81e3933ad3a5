"""The index beside the simulated engine, whose events reach it in vLLM's encoding."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kv_events import Rig

BLOCK = 4


class Agents:
    """Conversations that share a system prompt, take turns at random, and now and then start afresh."""

    def __init__(self, seed, *, count=6, echo_replies=True, max_tokens=150, system_tokens=18):
        self._random = random.Random(seed)
        self._system = self._words(system_tokens)
        self._echo_replies, self._max_tokens = echo_replies, max_tokens
        self.histories = [list(self._system) for _ in range(count)]

    def turn(self, number=None):
        history = self._random.choice(self.histories) if number is None else self.histories[number]
        if len(history) > self._max_tokens:
            history[:] = self._system
        history += self._words(self._random.randint(1, 20))
        prompt, reply = list(history), self._words(self._random.randint(1, 12))
        history += reply if self._echo_replies else self._words(3)
        return prompt, reply

    def _words(self, count):
        return [self._random.randrange(1, 50_000) for _ in range(count)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("events", "echo_replies"),
    [("on time", True), ("last late", False), ("late", False), ("never", False)],
)
def test_every_sequential_prediction_is_exact_under_eviction(seed, events, echo_replies):
    """A reply's blocks can be known only from events, so the late ones have no reply sent back."""
    rig = Rig(BLOCK, 100, has_events=events != "never", max_step_tokens=32)
    agents = Agents(seed, echo_replies=echo_replies)
    partly_evicted = 0
    for number in range(250):
        prompt, reply = agents.turn()
        predicted = rig.predicted(prompt)
        assert predicted == rig.run(prompt, reply, events=events), f"request {number}"
        partly_evicted += 20 < predicted < len(prompt) - 40
    assert partly_evicted > 3


def test_history_is_a_close_lower_bound_when_replies_are_sent_back():
    rig, agents = Rig(BLOCK, 100, has_events=False), Agents(0)
    pairs = []
    for _ in range(400):
        prompt, reply = agents.turn()
        pairs.append((rig.predicted(prompt), rig.run(prompt, reply, events="never")))
        assert rig.index.block_count < 100
    assert all(predicted <= actual for predicted, actual in pairs)
    assert sum(predicted for predicted, _ in pairs) > 0.85 * sum(actual for _, actual in pairs)


def test_history_takes_over_when_events_stop_and_hands_back_when_they_resume():
    rig, agents = Rig(BLOCK, 100), Agents(1, echo_replies=False)

    def errors(count, events):
        turns = (agents.turn() for _ in range(count))
        return [rig.predicted(prompt) - rig.run(prompt, reply, events=events) for prompt, reply in turns]

    assert not any(errors(60, "on time"))
    assert not rig.index.events_silent
    errors(120, "never")
    assert rig.index.events_silent
    assert not any(errors(100, "never"))
    rig.index.clear()  # as the feed does at the gap
    errors(60, "on time")
    assert not rig.index.events_silent
    assert not any(errors(100, "on time"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("block_count", [2000, 220], ids=["roomy", "evicting"])
def test_a_late_router_predicts_the_cache_after_one_turn_of_each_conversation(seed, block_count):
    rig = Rig(BLOCK, block_count, max_step_tokens=8)
    agents = Agents(seed, max_tokens=260, system_tokens=60)
    for _ in range(30):
        rig.run(*agents.turn())
    rig.restart_router()
    for number in range(6):
        rig.run(*agents.turn(number))

    turns = (agents.turn() for _ in range(120))
    pairs = [(rig.predicted(prompt), rig.run(prompt, reply)) for prompt, reply in turns]
    total_error = sum(abs(predicted - actual) for predicted, actual in pairs)
    assert total_error <= (0 if block_count == 2000 else 0.01 * sum(actual for _, actual in pairs))


@pytest.mark.parametrize("events", ["on time", "late"])
@pytest.mark.parametrize("new_tokens", [1, 3, 4, 9, 40])
def test_one_turn_reveals_an_unknown_parent_even_in_repetitive_text(events, new_tokens):
    rig, reply = Rig(BLOCK, 100), list(range(100, 113))
    rig.run([7] * 40)
    rig.restart_router()
    prompt = [7] * (40 + new_tokens)
    rig.run(prompt, reply, events=events)
    rig.deliver()
    assert rig.predicted([*prompt, *reply, 1]) == rig.actual([*prompt, *reply, 1]) > len(prompt) + 8


def test_two_open_prompts_that_end_alike_are_not_confused():
    rig, ending = Rig(BLOCK, 100), [5] * 9
    starts = [[1] * 16, [2] * 16]
    for start in starts:
        rig.run([*start, 0])
    rig.restart_router()
    requests = [rig.send(start + ending, [start[0] + 10] * 9) for start in starts]
    while rig.engine.busy:
        rig.step()
    for request in requests:
        rig.settle(request)
    with_the_others_reply = starts[0] + ending + [12] * 9
    assert rig.predicted(with_the_others_reply) == rig.actual(with_the_others_reply) == 24


def test_a_prompt_that_the_worker_renders_is_remembered_until_the_cache_turns_over():
    rig = Rig(BLOCK, 40)
    text, ours, theirs = list(range(1, 13)), [900_001, 900_002, *range(20, 31)], [9] * 18 + [*range(20, 31)]
    rig.run(text + theirs, routed_as=text + ours)
    assert rig.predicted(text + ours) == 24
    assert rig.predicted([*text, 900_003, 900_004, *range(20, 31)]) == 12  # another image

    filler = [[1000 + number] * 17 for number in range(11)]
    for prompt in filler[:7]:  # these fill the cache exactly, so the stand-in must not count as well
        rig.run(prompt)
    assert rig.predicted(text + theirs) == rig.actual(text + theirs) == 40
    assert rig.predicted(text + ours) == 24
    for prompt in filler[7:]:
        rig.run(prompt)
    assert rig.predicted(text + ours) == 0
    assert not rig.index.events_silent


def test_lost_removals_heal_through_cached_tokens():
    rig, prompt = Rig(BLOCK, 20), list(range(1, 34))
    rig.run(prompt)
    rig.engine.reset_cache()
    rig.engine.pool.take_events()
    assert (rig.predicted(prompt), rig.run(prompt)) == (32, 0)
    rig.run(list(range(100, 175)))
    assert rig.predicted(prompt) == rig.actual(prompt) == 0


def test_lost_stores_heal_through_cached_tokens():
    rig, prompt = Rig(BLOCK, 20), list(range(1, 34))
    rig.run(prompt)
    rig.index.clear()
    assert (rig.predicted(prompt), rig.run(prompt)) == (0, 32)
    assert rig.predicted(prompt) == 32


_TOKENS = st.lists(st.integers(1, 2), min_size=1, max_size=14)
_ACTION = st.one_of(
    st.tuples(st.just("send"), st.integers(0, 30), st.integers(0, 30), _TOKENS, _TOKENS),
    st.tuples(st.just("step"), st.integers(1, 8), st.booleans()),
    st.tuples(st.just("abort"), st.integers(0, 30)),
    st.tuples(st.just("reset")),
)


@settings(max_examples=100)
@given(st.lists(_ACTION, min_size=10, max_size=60), st.sampled_from([3, 64]))
def test_the_index_agrees_with_the_engine_after_any_sequence_of_events(actions, max_step_tokens):
    """Two token ids and a tiny cache make copies, forks, holes and preemption common."""
    rig, texts, running = Rig(2, 24, max_step_tokens=max_step_tokens), [[]], []

    def step(deliver):
        for request in rig.step(deliver=deliver):
            running.remove(request)
            rig.settle(request)

    for kind, *arguments in actions:
        if kind == "send":
            which, length, more, reply = arguments
            prompt = texts[which % len(texts)][: min(length, 16)] + more
            texts.append(prompt + reply)
            running.append(rig.send(prompt, reply))
        elif kind == "step":
            for _ in range(arguments[0]):
                step(deliver=arguments[1])
        elif kind == "abort" and running:
            request = running.pop(arguments[0] % len(running))
            rig.engine.abort(request)
            rig.settle(request)
        elif kind == "reset":
            rig.engine.reset_cache()
    while rig.engine.busy:
        step(deliver=False)
    rig.step()

    for text in texts:
        assert rig.predicted([*text, 0]) == rig.actual([*text, 0])
