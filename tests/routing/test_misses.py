"""Causes of misses, on prompts from the real renderer."""

import random
from types import SimpleNamespace

import pytest

from tests.support.kv_events import CLEARED, MODEL, prefix_of, stored, tell
from tests.support.models import tiny_model
from warmroute.prompt.renderer import load_renderer
from warmroute.request import Conversation
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import KeyCache
from warmroute.routing.job import Job
from warmroute.routing.misses import MissAnalyst
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import RenderSettings

BLOCK = 16


def text(seed, length=60):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz   ", k=length)).strip()


def conversation(name, turns):
    messages = [{"role": "system", "content": text("system", 200)}]
    for turn in range(turns):
        messages.append({"role": "user", "content": text(f"{name} asks {turn}")})
        messages.append({"role": "assistant", "content": text(f"{name} hears {turn}")})
    return messages[:-1]


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return load_renderer(RenderSettings(model=str(tiny_model(tmp_path_factory.mktemp("model")))))


class Client:
    """Sends prompts to a worker that, unless told otherwise, has every earlier prompt cached."""

    def __init__(self, renderer, analyst=None):
        self.renderer, self.analyst = renderer, analyst or MissAnalyst()
        self.slow_calls = 0
        self._sent_keys = set()

    def send(self, messages, *, cached=None, elsewhere=0, root=0, tools=None):
        chat = Conversation(messages=messages, tools=tools)
        prompt = self.renderer.render(chat)
        prefix, self.prompt_tokens = KeyCache().prefix(root, prompt.ids), len(prompt.ids)
        if cached is None:
            hits = len(self._sent_keys.intersection(prefix.keys(BLOCK)))
            cached = BLOCK * min(hits, (len(prompt.ids) - 1) // BLOCK)
        self._sent_keys.update(prefix.keys(BLOCK))
        lease = SimpleNamespace(
            job=SimpleNamespace(prefix=prefix),
            target=SimpleNamespace(index=CacheIndex(MODEL, BLOCK, 100, False)),
            predicted_cached_tokens=cached,
            best_cached_tokens=max(cached, elsewhere),
        )

        sighting = self.analyst.observe(lease, messages)
        self.slow_calls += sighting.may_have_changed
        starts = self.renderer.message_starts(chat, prompt) if sighting.may_have_changed else []
        miss = sighting.explain(lease, len(prompt.ids), cached, starts)
        assert sum(miss.tokens.values()) == len(prompt.ids) - cached
        return miss

    def converse(self, name, turns):
        return [self.send(conversation(name, turn + 1)) for turn in range(turns)]


@pytest.fixture
def client(renderer):
    return Client(renderer)


def test_turns_and_conversations_that_share_a_system_prompt_are_only_new(client):
    misses = [miss for name in "abcdef" for miss in client.converse(name, 5)]
    assert all(list(miss.tokens) == ["new"] and miss.diverged_at_message is None for miss in misses)
    assert client.slow_calls == 0


def test_a_conversation_that_began_elsewhere_is_not_a_change(client):
    client.converse("a", 4)
    assert list(client.send(conversation("b", 4)).tokens) == ["new"]


def test_conversations_that_say_the_same_short_things_are_not_confused(client):
    for turns in range(6):
        for name, length in (("a", 10), ("b", 300), ("c", 100)):
            messages = [conversation(name, 1)[0], {"role": "user", "content": text(name, length)}]
            messages += [
                {"role": "assistant", "content": "yes"},
                {"role": "user", "content": "go on"},
            ] * turns
            assert list(client.send(messages).tokens) == ["new"]


def test_another_last_message_is_new_content(client):
    client.converse("a", 4)
    for turns in (4, 2):
        asked_again = [*conversation("a", turns)[:-1], {"role": "user", "content": text("other")}]
        assert list(client.send(asked_again).tokens) == ["new"]


def test_what_was_sent_before_is_on_a_busy_worker_or_evicted(client):
    client.converse("a", 3)
    sent = client.prompt_tokens // BLOCK * BLOCK
    miss = client.send(conversation("a", 4), cached=160, elsewhere=320)
    assert miss.tokens == {"busy": 160, "evicted": sent - 320, "new": client.prompt_tokens - sent}


@pytest.mark.parametrize("where", ["start", "end"])
@pytest.mark.parametrize("edited", range(8))
def test_an_edit_names_its_message(client, edited, where):
    client.converse("b", 2)
    client.converse("a", 5)
    before = client.prompt_tokens
    messages = conversation("a", 6)
    content = messages[edited]["content"]
    messages[edited]["content"] = f"12:05 {content}" if where == "start" else f"{content} 12:05"
    miss = client.send(messages)
    assert miss.diverged_at_message == edited
    assert set(miss.tokens) == {"changed", "new"}
    assert miss.tokens["new"] == client.prompt_tokens - before

    messages += conversation("a", 7)[-2:]
    assert list(client.send(messages).tokens) == ["new"]


def test_an_edit_of_the_previous_turn_itself_is_found(client):
    client.converse("a", 2)
    messages = conversation("a", 3)
    messages[2]["content"] = "[cleared]"
    messages[3]["content"] = "[cleared]"
    messages[1]["content"] += " [cleared]"
    assert client.send(messages).diverged_at_message == 1


def test_dropping_old_turns_is_a_change(client):
    client.converse("a", 5)
    messages = conversation("a", 6)
    del messages[1:5]
    assert client.send(messages).diverged_at_message == 1


def test_a_new_tool_is_a_change_at_the_first_message(client):
    client.converse("a", 3)
    miss = client.send(conversation("a", 4), tools=[{"type": "function", "function": {"name": "read"}}])
    assert miss.diverged_at_message == 0


def test_another_tenants_prompts_explain_nothing(client):
    client.converse("a", 3)
    assert list(client.send(conversation("a", 4), root=1).tokens) == ["new"]


def test_old_prompts_are_forgotten(renderer):
    client = Client(renderer, MissAnalyst(max_bytes=5000))
    for root in range(20):
        client.send(conversation("a", 1), root=root)
    assert "evicted" in client.send(conversation("a", 1), root=19, cached=0).tokens
    assert "evicted" not in client.send(conversation("a", 1), root=0, cached=0).tokens


@pytest.mark.parametrize("shape", ["start", "middle", "own message", "second message"])
def test_a_clock_in_the_system_prompt_of_one_shot_requests_is_a_change(client, shape):
    def ask(minute):
        clock, rules, more = f"It is 10:0{minute}.", text("rules", 900), text("more", 900)
        texts = {
            "start": [f"{clock} {rules}"],
            "middle": [f"{rules} {clock} {more}"],
            "own message": [clock, rules],
            "second message": [rules, f"{clock} {more}"],
        }[shape]
        system = [{"role": "system", "content": each} for each in texts]
        return client.send([*system, {"role": "user", "content": text(minute)}])

    first, second, again = ask(1), ask(2), ask(1)
    assert list(first.tokens) == list(again.tokens) == ["new"]
    assert second.diverged_at_message == (shape == "second message")
    assert second.tokens["changed"] > 5 * second.tokens["new"]


def test_other_system_prompts_are_new(client):
    for name in "abc":
        messages = [{"role": "system", "content": text(name, 900)}, {"role": "user", "content": "Hello"}]
        assert list(client.send(messages).tokens) == ["new"]


class Fleet:
    """The real scheduler, before workers that report whatever the test says."""

    def __init__(self, tier_blocks=0):
        self.scheduler, self.analyst = Scheduler(seed=0), MissAnalyst()
        self.add_worker("first", tier_blocks)

    def add_worker(self, name, tier_blocks=0):
        self.target = self.scheduler.add_target(name, None, CacheIndex(MODEL, 4, 21, False, tier_blocks))

    def miss(self, token, *, meanwhile=lambda: None):
        lease = self.scheduler.submit(Job(prefix_of([token] * 61)), 0)
        sighting = self.analyst.observe(lease)
        sighting.note_placement(lease)
        meanwhile()
        self.scheduler.release(lease, 0, ran=True, cached_tokens=0)
        return sighting.explain(lease, 61, 0, []).tokens


@pytest.mark.parametrize(("tier_blocks", "others", "cause"), [(0, 2, "evicted"), (40, 3, "tier_evicted")])
def test_a_miss_names_the_tier_that_failed(tier_blocks, others, cause):
    fleet = Fleet(tier_blocks)
    for token in range(1 + others):
        assert fleet.miss(token) == {"new": 61}
    assert fleet.miss(0) == {cause: 60, "new": 1}


def test_a_prefix_that_the_disk_did_not_deliver_is_a_failed_move():
    fleet = Fleet()
    on_disk = [stored([at + 1], [0] * 4, at or None, medium="STORAGE") for at in range(15)]
    tell(fleet.target.index, *on_disk)
    assert fleet.miss(0) == {"move_failed": 60, "new": 1}


@pytest.mark.parametrize("mishap", ["reset", "reset announced late", "restart", "drain", "removal"])
def test_a_cache_that_was_emptied_or_left_is_lost_and_not_evicted(mishap):
    fleet = Fleet()
    fleet.miss(0)
    home = fleet.target
    if mishap == "reset":
        tell(home.index, CLEARED)
    elif mishap == "restart":
        home.index.clear()
    elif mishap in ("drain", "removal"):
        fleet.add_worker("second")
        fleet.scheduler.set_available(home, False) if mishap == "drain" else fleet.scheduler.remove_target(
            home
        )
    late = (lambda: tell(home.index, CLEARED)) if mishap == "reset announced late" else lambda: None
    assert fleet.miss(0, meanwhile=late) == {"lost": 60, "new": 1}
    for token in 1, 2:
        fleet.miss(token)
    assert fleet.miss(0) == {"evicted": 60, "new": 1}
