"""The fields that all dialects share, and which of a body's fields reach the worker."""

from functools import cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from warmroute.api.shapes import MAX_INTEGER, Name, Natural, TokenId, field_names, read
from warmroute.api.unread_fields import check_unread
from warmroute.pacing import pace
from warmroute.repairs import named
from warmroute.request import Conversation, JsonObject, PlainPrompts, Request, WorkerRoute

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_IdText = Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")]

# Fields that a client may not send to a worker. They can replace the prompt, name a host for the worker to
# contact, or falsify its KV events.
_ROUTER_ONLY = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode", "prompt_token_ids"}
)


class Envelope(Struct, kw_only=True):
    """The fields that the router itself reads from every request, in any dialect."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: Name | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None

    def request(
        self, route: WorkerRoute, prompt: Conversation | PlainPrompts, options: JsonObject, repairs: list[str]
    ) -> Request:
        return Request(
            route=route,
            model=self.model,
            input=prompt,
            stream=bool(self.stream) and route.generates,
            cache_salt=self.cache_salt,
            priority=self.priority,
            unstreamable=not route.generates,
            options=options,
            repairs=repairs,
        )


class Truncation(Struct, kw_only=True):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=MAX_INTEGER)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class Sampling(Struct, kw_only=True):
    """vLLM's sampling fields. They are checked here and passed on as the client wrote them."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INTEGER)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=MAX_INTEGER)] | None = None
    min_tokens: Natural | None = None
    ignore_eos: bool | None = None
    stop: Name | list[Name] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logit_bias: dict[_IdText, float] | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    bad_words: list[Name] | None = None
    structured_outputs: JsonObject | None = None
    thinking_token_budget: int | None = None
    repetition_detection: JsonObject | None = None
    vllm_xargs: JsonObject | None = None


_SAMPLING = field_names(Sampling)


def forward_all(
    body: JsonObject, consumed: frozenset[str], known: frozenset[str], repairs: list[str]
) -> JsonObject:
    """The worker's options for a dialect that it speaks itself: every field that parsing has not consumed.

    An unknown field is forwarded too, since a newer worker may know it.
    """
    read(body, Sampling)
    check_unread(body, _all_known(consumed, known), repairs)
    options = _filtered({name: value for name, value in body.items() if name not in consumed}, known, repairs)
    return _with_greedy_top_p(options, body.get("n"))


def forward_sampling(body: JsonObject, known: frozenset[str], repairs: list[str]) -> JsonObject:
    """The worker's options for a translated dialect: only sampling, since it might misread other fields."""
    read(body, Sampling)
    check_unread(body, _all_known(known), repairs)
    repairs += (named("skipped_router_field", name) for name in _ROUTER_ONLY.intersection(body))
    options = _filtered({name: value for name, value in body.items() if name in _SAMPLING}, known, repairs)
    return _with_greedy_top_p(options, 1)


def without_router_fields(body: JsonObject) -> JsonObject:
    """A whole body that has been parsed already, as a worker may get it."""
    return _with_greedy_top_p(_filtered(body, frozenset(body), []), body.get("n"))


@cache  # so its arguments must be constants, and never a client's field names
def _all_known(*dialects_own: frozenset[str]) -> frozenset[str]:
    return _SAMPLING.union(_ROUTER_ONLY, *dialects_own)


def _with_greedy_top_p(options: JsonObject, choice_count: int | None) -> JsonObject:
    """Rewrites `top_p: 0`, which vLLM refuses, as greedy sampling. With `n` it refuses temperature 0 too."""
    if options.get("top_p") == 0:
        del options["top_p"]
        options.update({"temperature": 0} if choice_count in (None, 1) else {"top_k": 1})
    return options


def _filtered(options: JsonObject, known: frozenset[str], repairs: list[str]) -> JsonObject:
    kept = {}
    for name, value in options.items():
        if name in _ROUTER_ONLY:
            repairs.append(named("skipped_router_field", name))
        elif value is None and (name in _SAMPLING or name in known):
            continue  # vLLM refuses null for some of the fields that it lets a client leave out
        elif name in ("structured_outputs", "response_format"):  # a schema may name any property
            kept[name] = value
        else:
            kept[name] = _without_router_fields(value, repairs)
    return kept


def _without_router_fields(value: Any, repairs: list[str]) -> Any:
    """Removes router-only fields at any depth, since vLLM also reads them from `vllm_xargs`.

    Only the objects that change are copied, since an unknown field may be most of the body.
    """
    if not isinstance(value, dict):
        return value
    pace()
    changed = {
        name: kept
        for name, item in value.items()
        if type(item) is dict and (kept := _without_router_fields(item, repairs)) is not item
    }
    if found := [name for name in _ROUTER_ONLY if name in value]:
        repairs += (named("skipped_router_field", name) for name in found)
    elif not changed:
        return value
    return {name: changed.get(name, item) for name, item in value.items() if name not in _ROUTER_ONLY}
