"""Causes of misses, on prompts from the real renderer."""

import random
from types import SimpleNamespace

import pytest

from tests.support.models import tiny_model
from warmroute.prompt.renderer import load_renderer
from warmroute.request import Conversation
from warmroute.routing.cache.keys import KeyCache
from warmroute.routing.misses import MissAnalyst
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
            target=SimpleNamespace(index=SimpleNamespace(block_tokens=BLOCK)),
            predicted_cached_tokens=cached,
            best_cached_tokens=max(cached, elsewhere),
        )

        def message_starts():
            self.slow_calls += 1
            return self.renderer.message_starts(chat, prompt)

        miss = self.analyst.observe(lease, messages).explain(lease, len(prompt.ids), cached, message_starts)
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
