"""What kind of vLLM the simulated worker stands for."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from warmroute.errors import SetupError
from warmroute_workers.vllm.flags import VllmFlags

_Count = Annotated[int, Meta(gt=0)]


class SimOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    time_scale: float = 1.0
    block_tokens: _Count = 16
    cache_layout: str = "full"  # as `parse_layout` reads it
    block_count: Annotated[int, Meta(gt=1)] | None = None  # None: about what an H100 has for an 8B model
    match_unit_tokens: _Count | None = None  # None: the layout's
    context_tokens: _Count | None = None  # None: the model's, as far as the cache can hold it
    max_step_tokens: _Count = 8192
    max_running: _Count = 1024
    ranks: _Count = 1
    adapters: list[str] = []
    api_key: str | None = None
    tool_parser: str | None = "sim"
    reasoning_parser: str | None = "sim"
    reports_cached_tokens: bool = True
    addon: bool = True
    events: bool = True
    events_port: int | None = None
    lists_event_sources: bool = True
    replay_batches: _Count = 10_000
    priority_policy: bool = True
    cpu_tier_bytes: _Count | None = None  # None: no tier, or with `peer_pull` one of twice the cache
    kv_token_bytes: _Count | None = None  # None: by the model's configuration
    peer_pull: bool = False
    role: Literal["both", "prefill", "decode"] | None = None
    hand_over_lease_s: float = 30.0
    checks_lease: bool = True  # as vLLM does from 0.35; before, it reads a late hand-over
    peer_timeout_s: float = 10.0  # not scaled by `time_scale`
    recomputes_failed_loads: bool = True  # as `warmroute worker` sets vLLM up; by default it answers 500
    accepts_ids: bool = True  # vLLM 0.36 ignores them without --enable-prompt-token-ids, or a role
    packed_ids: bool = True
    weights_id: str | None = "0" * 16  # the simulation has no weights, so all its workers have the same


_NUMBERS = {
    "--block-size": "block_tokens",
    "--num-gpu-blocks-override": "block_count",
    "--max-model-len": "context_tokens",
    "--max-num-batched-tokens": "max_step_tokens",
    "--max-num-seqs": "max_running",
    "--prefix-match-unit": "match_unit_tokens",
    "--data-parallel-size": "ranks",
    "--replay-batches": "replay_batches",
}
_SWITCHES = {
    "--no-enable-prompt-tokens-details": "reports_cached_tokens",
    "--no-enable-prompt-token-ids": "accepts_ids",
    "--no-addon": "addon",
    "--no-kv-events": "events",
    "--no-kv-event-sources": "lists_event_sources",
}


def with_flags(options: SimOptions, flags: VllmFlags) -> tuple[SimOptions, list[str]]:
    """The options as changed by vLLM's flags, and the flags that mean nothing to a simulation."""
    changes: dict[str, object] = {}
    ignored = []
    for name in flags.names:
        if name in _NUMBERS:
            changes[_NUMBERS[name]] = flags.number(name, 0)
        elif name in _SWITCHES:
            changes[_SWITCHES[name]] = False
        elif name == "--lora-modules":
            changes["adapters"] = [module.partition("=")[0] for module in flags.values(name)]
        elif name == "--scheduling-policy":
            changes["priority_policy"] = flags.text(name) == "priority"
        elif name == "--cache-layout":
            changes["cache_layout"] = flags.text(name)
        elif name == "--api-key":
            changes["api_key"] = flags.text(name)
        else:
            ignored.append(name)
    try:
        return msgspec.convert(msgspec.structs.asdict(options) | changes, SimOptions), ignored
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        flag = next((flag for flag, field in _NUMBERS.items() if field == key.rstrip("`")), key)
        raise SetupError(f"{flag}: {problem}") from None
