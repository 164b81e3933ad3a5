"""What shows only when one model's workers are compared with each other."""

from collections import Counter
from collections.abc import Iterable, Mapping

from warmroute.fleet.client.probe import one_line
from warmroute.fleet.engines.facts import Facts
from warmroute.fleet.verify.verification import Verdict
from warmroute.routing.scheduler import Traits


def mixed_settings(workers: list[tuple[Facts, Verdict]]) -> list[str]:
    """How one model's workers differ in ways that clients would notice."""
    parsers = [facts.parsers for facts, _ in workers if facts.parsers]
    tool_parsers = {each.tool for each in parsers}
    tool_parsers |= {None for _, verdict in workers if verdict.takes_tools is False}
    if tool_parsers == {None} and any(verdict.takes_tools for _, verdict in workers):
        tool_parsers.add("unknown")
    values: dict[str, set[str | None] | set[str] | set[int | None]] = {
        "tool parsers": tool_parsers,
        "reasoning parsers": {each.reasoning for each in parsers},
        "engines": {facts.engine for facts, _ in workers},
        "context lengths": {facts.model.context_tokens for facts, _ in workers},
    }
    return [
        one_line(
            f"the workers have mixed {name}: " + ", ".join(sorted(str(each or "none") for each in found))
        )
        for name, found in values.items()
        if len(found) > 1
    ]


def other_models(workers: Mapping[str, Facts]) -> dict[str, str]:
    """By URL, why a worker seems to serve another model than its peers.

    Models of one family share a tokenizer and a template, so no probe tells them apart. Their names can.
    """
    roots = {facts.model.root for facts in workers.values() if facts.model.is_named}
    return {
        url: one_line(f"it serves {facts.model.root!r}, while other workers serve {min(roots)!r}")
        for url, facts in workers.items()
        if roots and facts.model.root not in roots
    }


def disputed_adapters(workers: Iterable[Facts]) -> frozenset[str]:
    """The names under which workers have loaded different paths, and so perhaps different weights."""
    loaded = {each for facts in workers for each in facts.model.adapter_paths}
    return frozenset(name for name, count in Counter(name for name, _ in loaded).items() if count > 1)


def why_no_hand_over(prefiller: Traits, serving: Iterable[Traits]) -> str | None:
    """Why none of the workers that serve replies can take a prompt over from a prefill worker."""
    formats = {each.kv_format for each in serving if each.role}
    if not formats:
        return "no other worker can take its KV; start them with --role decode"
    if prefiller.kv_format not in formats:
        return (
            "it and the other workers differ in weights, adapters, vLLM release or KV settings, "
            "or only one side is reached on loopback"
        )
    return None
