"""What shows only when one model's workers are compared with each other."""

from collections import Counter
from collections.abc import Iterable, Mapping

from warmroute.fleet.client.probe import one_line
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.verify.verification import Verdict
from warmroute.routing.capabilities import Capabilities


def mixed_settings(workers: list[tuple[WorkerInfo, Verdict]]) -> list[str]:
    """How one model's workers differ in ways that clients would notice."""
    parsers = [info.parsers for info, _ in workers if info.parsers]
    tool_parsers = {each.tool for each in parsers}
    tool_parsers |= {None for _, verdict in workers if verdict.takes_tools is False}
    if tool_parsers == {None} and any(verdict.takes_tools for _, verdict in workers):
        tool_parsers.add("unknown")
    values: dict[str, set[str | None] | set[str] | set[int | None]] = {
        "tool parsers": tool_parsers,
        "reasoning parsers": {each.reasoning for each in parsers},
        "engines": {info.engine for info, _ in workers},
        "context lengths": {info.model.context_tokens for info, _ in workers},
    }
    return [
        one_line(
            f"the workers have mixed {name}: " + ", ".join(sorted(str(each or "none") for each in found))
        )
        for name, found in values.items()
        if len(found) > 1
    ]


def other_models(workers: Mapping[str, WorkerInfo]) -> dict[str, str]:
    """By URL, why a worker seems to serve another model than its peers.

    Models of one family share a tokenizer and a template, so no probe tells them apart. Their names can.
    """
    roots = {info.model.root for info in workers.values() if info.model.is_named}
    return {
        url: one_line(f"it serves {info.model.root!r}, while other workers serve {min(roots)!r}")
        for url, info in workers.items()
        if roots and info.model.root not in roots
    }


def disputed_adapters(workers: Iterable[WorkerInfo]) -> frozenset[str]:
    """The names under which workers have loaded different paths, and so perhaps different weights."""
    loaded = {(name, path) for info in workers for name, path in info.model.adapters.items() if path}
    return frozenset(name for name, count in Counter(name for name, _ in loaded).items() if count > 1)


def why_no_hand_over(prefiller: Capabilities, serving: Iterable[Capabilities]) -> str | None:
    """Why none of the workers that serve replies can take a prompt over from a prefill worker."""
    formats = {each.kv_format for each in serving if each.role}
    if not formats:
        return "no other worker can take its KV; start them with --role decode, on vLLM 0.35 or later"
    if prefiller.kv_format not in formats:
        return (
            "it and the other workers differ in weights, adapters, vLLM release or KV settings, "
            "or only one side is reached on loopback"
        )
    return None
