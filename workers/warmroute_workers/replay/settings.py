"""The settings of `warmroute replay`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmroute.settings import Count, Seconds
from warmroute_workers.sim.layouts import LAYOUT_HELP

Factor = Annotated[float, Meta(gt=0, le=1e6)]


def _doc(description: str) -> Meta:
    return Meta(description=description)


class ReplaySettings(Struct, kw_only=True, forbid_unknown_fields=True):
    workers: Annotated[Count, _doc("How many workers to simulate.")] = 4
    speed: Annotated[Factor, _doc("Start conversations this many times as fast.")] = 1.0
    concurrency: Annotated[Count | None, _doc("Keep this many conversations going, in place of --speed.")] = (
        None
    )
    policy: Annotated[str, _doc("Policies to compare, with commas between them, or `all`.")] = "warmroute"
    json: Annotated[bool, _doc("Print JSON in place of a table.")] = False
    chart: Annotated[str | None, _doc("Also run at other loads, and draw latency in this SVG file.")] = None
    requests: Annotated[Count | None, _doc("Replay only the first so many; 3000 if generated.")] = None
    seed: Annotated[int, _doc("For generated workloads, invented start times and ties.")] = 0
    max_pause_s: Annotated[Seconds, _doc("Cut longer pauses between turns to this.")] = 20.0
    shrink: Annotated[Factor, _doc("Divide all token counts by this, for small workers.")] = 1.0
    context_tokens: Annotated[Count, _doc("Leave out requests longer than this.")] = 131_072

    cache_tokens: Annotated[Count, _doc("Each worker's KV cache: its blocks times their size.")] = 467_000
    block_tokens: Annotated[Count, _doc("The block size. Small blocks are slow to simulate.")] = 512
    cache_layout: Annotated[str, _doc(LAYOUT_HELP)] = "full"
    max_step_tokens: Annotated[Count, _doc("vLLM's max_num_batched_tokens.")] = 8192
    long_prefill_token_threshold: Annotated[
        int, Meta(ge=0), _doc("As in vLLM: the most tokens of one prompt in a step, or 0 for no limit.")
    ] = 0
    step_times: Annotated[dict[str, float], _doc("Step times to change, as a JSON object.")] = {}
    replicas: Annotated[Count, _doc("How many routers share the traffic under `warmroute`.")] = 1
    max_queue_wait_s: Annotated[Seconds, _doc("The longest that a request waits in the router.")] = 120.0

    url: Annotated[
        list[str], _doc("Replay live against this endpoint. With several, --policy chooses among them.")
    ] = []
    served_model_name: Annotated[str | None, _doc("The model to ask for; by default, the first.")] = None
    url_api_key: Annotated[str | None, _doc("The key that the endpoint asks for.")] = None
    route: Annotated[Literal["chat", "completions"], _doc("How live prompts are sent.")] = "chat"

    cpu_tier_tokens: Annotated[int, Meta(ge=0), _doc("Each worker's KV tier in host memory.")] = 0
    peer_gbps: Annotated[
        Factor | None, _doc("Let workers pull KV from each other, at so many gigabytes a second.")
    ] = None
    prefill_workers: Annotated[int, Meta(ge=0, le=1024), _doc("How many prefill workers to add.")] = 0
    prefill_split: Annotated[
        Literal["auto", "always", "never"], _doc("When a prompt goes to a prefill worker.")
    ] = "auto"
    drop_thoughts: Annotated[
        bool, _doc("Rewrite each tool loop at the next user message, as many templates do.")
    ] = False
    prefill_ahead: Annotated[bool, _doc("Let `warmroute` work ahead, as the router does.")] = True
