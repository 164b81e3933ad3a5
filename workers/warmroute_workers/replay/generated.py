"""Built-in workloads. At speed 1, each is a moderate load for four workers of the default kind."""

from collections.abc import Callable, Iterator
from random import Random

from warmroute_workers.replay.workload import Conversation, Piece, Streams, Turn


def shared_prefix(requests: int, seed: int, groups: int = 80) -> list[Conversation]:
    """Single questions, each behind one of many 16,000-token prefixes."""
    random, streams = Random(seed), Streams()

    def turn() -> Turn:
        prefix = (16_000, streams.named(random.randrange(groups)))
        return Turn((prefix, (16_000 + _around(random, 2000), streams.fresh())), _around(random, 200))

    return [Conversation(start_s, [turn()]) for start_s in _arrivals(random, 6, requests)]


def hot_prefix(requests: int, seed: int) -> list[Conversation]:
    """Single questions, all behind one 16,000-token prefix."""
    random, streams = Random(seed), Streams()
    prefix = (16_000, streams.fresh())

    def turn() -> Turn:
        return Turn((prefix, (16_000 + _around(random, 4000), streams.fresh())), _around(random, 200))

    return [Conversation(start_s, [turn()]) for start_s in _arrivals(random, 6, requests)]


def no_sharing(requests: int, seed: int) -> list[Conversation]:
    """Prompts of about 10,000 tokens with nothing in common."""
    random, streams = Random(seed), Streams()
    return [
        Conversation(start_s, [Turn(((_around(random, 10_000), streams.fresh()),), _around(random, 200))])
        for start_s in _arrivals(random, 5, requests)
    ]


def agents(requests: int, seed: int) -> list[Conversation]:
    """Tool loops of 5 to 35 turns behind one 12,000-token preamble, with pauses of about 8 seconds."""
    random, streams = Random(seed), Streams()
    preamble = (12_000, streams.fresh())
    conversations = []
    for start_s in _arrivals(random, 0.1, requests):
        stream, tokens, turns = streams.fresh(), 12_000 + _around(random, 20_000), []
        for _ in range(min(random.randint(5, 35), requests)):
            output_tokens = _around(random, 250)
            prompt, echoed = [(preamble, (end, stream)) for end in (tokens, tokens + output_tokens)]
            turns.append(Turn(prompt, output_tokens, _around(random, 8000) / 1000, echoed=echoed))
            tokens += output_tokens + _around(random, 1200)
        if not turns:
            break
        conversations.append(Conversation(start_s, turns))
        requests -= len(turns)
    return conversations


def fan_out(requests: int, seed: int, children: int = 16) -> list[Conversation]:
    """Agents with 100,000 tokens of context, which each start 16 subagents from it at once."""
    random, streams = Random(seed), Streams()

    def child(context: Piece) -> Conversation:
        task = (context[0] + _around(random, 2000), streams.fresh())
        return Conversation(0.0, [Turn((context, task), _around(random, 200))])

    def parent(count: int) -> Turn:
        context = (100_000, streams.fresh())
        return Turn((context,), _around(random, 250), subagents=tuple(child(context) for _ in range(count)))

    counts = [min(left - 1, children) for left in range(requests, 0, -children - 1)]
    starts = zip(_arrivals(random, 0.02, len(counts)), counts, strict=True)
    return [Conversation(start_s, [parent(count)]) for start_s, count in starts]


GENERATORS: dict[str, Callable[[int, int], list[Conversation]]] = {
    "agents": agents,
    "shared-prefix": shared_prefix,
    "hot-prefix": hot_prefix,
    "no-sharing": no_sharing,
    "fan-out": fan_out,
}


def _arrivals(random: Random, per_s: float, count: int) -> Iterator[float]:
    start_s = 0.0
    for _ in range(count):
        yield start_s
        start_s += random.expovariate(per_s)


def _around(random: Random, mean: int) -> int:
    """Log-normal, as lengths in real traffic roughly are."""
    return max(round(mean * min(random.lognormvariate(-0.32, 0.8), 8.0)), 1)
