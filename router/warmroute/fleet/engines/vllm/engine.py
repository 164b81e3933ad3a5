"""vLLM behind the seam."""

import contextlib
import re
import sys
from collections.abc import Sequence

import msgspec

from warmroute.fleet.client.probe import ProbeError, Prober, UncheckableError
from warmroute.fleet.engines.base import ADAPTER_TIMEOUT_S, Advice
from warmroute.fleet.engines.info import AddOn, Report, WorkerInfo
from warmroute.fleet.engines.metrics_page import read_metrics
from warmroute.fleet.engines.vllm.errors import classify_error
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.fleet.engines.vllm.info import read_add_on
from warmroute.fleet.engines.vllm.metrics import read_report
from warmroute.fleet.engines.vllm.one_token import OneTokenProbe, TrialReply, one_token_fields
from warmroute.fleet.engines.vllm.request import Abilities, read_hand_over, write_request
from warmroute.fleet.engines.worker_request import HandOver, WorkerCall, WorkerRequest
from warmroute.reply import Chunk
from warmroute.request import JsonObject, WorkerRoute

_FIRST_WITH_STREAM_INTERVAL = (0, 32)

# With these a worker keeps state that a prompt cannot carry, or the reply is more than its text.
_STATEFUL_OPTIONS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "bad_words",
    "logits_processors",
    "echo",
    "return_token_ids",
    "return_tokens_as_token_ids",
)


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Detokenized(msgspec.Struct):
    prompt: str


class Vllm:
    health_path = "/health"
    advice = Advice(
        no_add_on="`warmroute worker` sets one up",
        ids_ignored="it ignores the ids in kv_transfer_params.prompt_token_ids. "
        "From 0.36, start vLLM with --enable-prompt-token-ids. "
        "Otherwise the likely cause is a vLLM before 0.27, or a proxy that drops the field",
        cached_tokens="start vLLM with --enable-prompt-tokens-details",
        tool_parser="start vLLM with --enable-auto-tool-choice --tool-call-parser NAME",
        reasoning_parser="start vLLM with --reasoning-parser NAME",
        prefix_cache="start vLLM with --enable-prefix-caching",
        events="start vLLM with --kv-events-config, or name its sockets with --kv-events",
    )
    classify_error = staticmethod(classify_error)
    decode_events = staticmethod(decode_batch_lazily)
    decode_chunk = staticmethod(msgspec.json.Decoder(Chunk).decode)

    def __init__(self, info: WorkerInfo | None) -> None:
        self._abilities = _abilities(info) if info else Abilities()
        self.takes_packed_ids = self._abilities.takes_packed_ids
        self._hand_over_lease_s = info.add_on.hand_over_lease_s if info and info.add_on else None

    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        return write_request(outgoing, self._abilities)

    def read_hand_over(self, outgoing: WorkerRequest, body: bytes) -> HandOver | None:
        return read_hand_over(outgoing, body, self._hand_over_lease_s) if self._hand_over_lease_s else None

    def stateful_option(self, options: JsonObject) -> str | None:
        return next((name for name in _STATEFUL_OPTIONS if options.get(name)), None)

    def prompt_id_options(self) -> JsonObject | None:
        # Its own /tokenize takes another path than chat, and for gpt-oss gives another prompt.
        return {"return_token_ids": True}

    def read_prompt_ids(self, body: bytes) -> list[int] | None:
        try:
            return msgspec.json.decode(body, type=TrialReply).prompt_token_ids
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None

    async def set_adapter(self, prober: Prober, name: str, path: str | None) -> str | None:
        route = "/v1/load_lora_adapter" if path else "/v1/unload_lora_adapter"
        body = {"lora_name": name} | ({"lora_path": path} if path else {})
        answer = await prober.ask(route, body, timeout_s=ADAPTER_TIMEOUT_S)
        if answer.status == 404 and b'"detail"' in answer.body:  # of the route; a missing adapter is named
            return (
                "it loads no adapters; start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            )
        return None if answer.status == 200 else answer.describe()

    async def read_add_on(self, prober: Prober) -> AddOn | None:
        return await read_add_on(prober)

    async def read_report(self, prober: Prober) -> Report:
        return read_report(await read_metrics(prober))

    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> OneTokenProbe:
        return OneTokenProbe(route, model_name, ids, render_version)

    async def encode(self, prober: Prober, model_name: str, text: str) -> list[int]:
        return await _tokenize(prober, {"model": model_name, "prompt": text, "add_special_tokens": False})

    async def decode(self, prober: Prober, model_name: str, ids: Sequence[int]) -> str:
        answer = await prober.ask("/detokenize", {"model": model_name, "tokens": list(ids)}, timeout_s=30.0)
        try:
            return answer.decode(_Detokenized).prompt
        except ProbeError as error:
            raise UncheckableError(str(error)) from None

    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        body = {**chat, "model": model_name}
        with contextlib.suppress(UncheckableError):
            return await _tokenize(prober, body)
        answer = await prober.ask(WorkerRoute.CHAT, {**body, **one_token_fields()}, timeout_s=timeout_s)
        if answer.is_refusal or (ids := answer.decode(TrialReply).prompt_token_ids) is None:
            raise UncheckableError(answer.describe() if answer.is_refusal else "it does not return ids")
        return ids


def _abilities(info: WorkerInfo) -> Abilities:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", info.engine_version or "")
    return Abilities(
        takes_priority=bool(info.priority_sign),
        takes_interval=found is not None and (int(found[1]), int(found[2])) >= _FIRST_WITH_STREAM_INTERVAL,
        takes_packed_ids=bool(info.add_on and info.add_on.packed_ids) and sys.byteorder == "little",
        tool_parser=info.parsers.tool if info.parsers else None,
    )


async def _tokenize(prober: Prober, body: JsonObject) -> list[int]:
    answer = await prober.ask("/tokenize", body, timeout_s=30.0)
    if answer.is_refusal:
        raise UncheckableError(answer.describe())
    return answer.decode(_Tokenized).tokens
