"""Multi-turn conversations sent one request at a time, to compare predictions with a worker's own counts."""

import json
import random
import time
from typing import NamedTuple

_SYSTEM_PROMPT = "You are a careful assistant. Read each note, and answer in one short sentence. " * 4
_WORDS = [
    "river",
    "stone",
    "market",
    "winter",
    "garden",
    "engine",
    "letter",
    "bridge",
    "silver",
    "forest",
    "window",
    "harbor",
    "music",
    "paper",
]


class Turn(NamedTuple):
    conversation: int
    worker: str
    prompt_tokens: int
    cached_tokens: int
    predicted_tokens: int
    first_token_s: float


def notes(chance, words):
    return " ".join(chance.choices(_WORDS, k=words))


def converse(router, model, order, *, words, seed=0):
    """One turn of the conversation with each number in `order`. Each adds the reply and a new note."""
    chance = random.Random(seed)
    histories = {number: [{"role": "system", "content": _SYSTEM_PROMPT}] for number in order}
    turns = []
    for number in order:
        messages = histories[number]
        messages.append({"role": "user", "content": f"Note for case {number}: {notes(chance, words)}"})
        body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        began, first_token_s, events = time.perf_counter(), None, []
        with router.open("POST", "/v1/chat/completions", body, timeout_s=600) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    first_token_s = first_token_s or time.perf_counter() - began
                    events.append(json.loads(line[6:]))
        text = "".join(
            choice["delta"].get("content") or "" for event in events for choice in event["choices"]
        )
        messages.append({"role": "assistant", "content": text})
        usage = events[-1]["usage"]
        turns.append(
            Turn(
                number,
                response.headers["x-warmroute-worker"],
                usage["prompt_tokens"],
                usage["prompt_tokens_details"]["cached_tokens"],
                int(response.headers["x-warmroute-predicted-cached-tokens"]),
                first_token_s,
            )
        )
    return turns


def evicting_run(router, model):
    """Three conversations pause while four others grow into their memory, and then come back."""
    order = [*_shuffled_rounds([0, 1, 2], 3), *_shuffled_rounds([3, 4, 5, 6], 4), 2, 1, 0]
    return converse(router, model, order, words=140)


def _shuffled_rounds(conversations, rounds, seed=0):
    """Every conversation once a round, in a new order each time, so that round robin has no luck."""
    chance = random.Random(seed)
    return [number for _ in range(rounds) for number in chance.sample(conversations, len(conversations))]


def evicted_turns(turns, block_tokens):
    """Turns that went back to their conversation's worker, and found less than they had left there."""
    last, found = {}, []
    for turn in turns:
        before = last.get(turn.conversation)
        if (
            before
            and before.worker == turn.worker
            and turn.cached_tokens < before.prompt_tokens - block_tokens
        ):
            found.append(turn)
        last[turn.conversation] = turn
    return found


def hit_rate(turns):
    return sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)


def forking_turns(seed, count):
    """Conversations that share a system prompt, and now and then fork, edit their past or repeat a turn.

    Yields each prompt's ids with a list of ids for its reply, which the caller may change in place.
    """
    draw = random.Random(seed)

    def words(least, most):
        return [draw.randrange(1, 250) for _ in range(draw.randint(least, most))]

    system, ending = words(200, 260), words(20, 20)  # many turns end alike, as with a harness's reminder
    histories = [list(system) for _ in range(5)]
    for _ in range(count):
        history, chance = draw.choice(histories), draw.random()
        if len(history) > 900:
            history[:] = system[: draw.choice([10, len(system)])]
        elif chance < 0.12:
            other = draw.choice(histories)
            history[:] = other[: draw.randint(1, len(other))]
        elif chance < 0.24:
            history[-draw.randint(1, min(len(history), 150))] = 251
        if chance < 0.92:
            history += words(1, 100) + ending
        reply = words(1, 70)
        yield list(history), reply
        if draw.random() < 0.7:
            history += reply
