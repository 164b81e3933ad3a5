"""SGLang as an engine."""

import re
from types import MappingProxyType
from typing import Any

import msgspec

from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.failures import WorkerError, classify_status
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.base import Advice, Engine, tokenize
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.engines.sglang.events import decode_events
from warmroute.fleet.engines.sglang.info import LOAD_METRICS
from warmroute.fleet.engines.sglang.request import PROMPT_IDS_OPTION, chat_fields, write_request
from warmroute.fleet.engines.smallest import DECOY, SmallestRequest
from warmroute.fleet.engines.worker_request import WorkerCall, WorkerRequest
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.reply import Choice, Chunk
from warmroute.request import JsonObject, PlainPrompts, PromptMode, WorkerRoute

_RETURN_IDS = {PROMPT_IDS_OPTION: True}
_OVERFLOWS = (
    re.compile(
        r"[Ii]nput (?:length )?\((?P<prompt>\d{1,12}) tokens\).{0,60}?length \((?P<limit>\d{1,12}) tokens"
    ),
    re.compile(
        r"context length of (?P<limit>\d{1,12}) tokens.{0,80}?: (?P<prompt>\d{1,12}) tokens from the input"
    ),
)


class _Choice(Choice, gc=False):
    stop_reason: int | str | None = msgspec.field(default=None, name="matched_stop")


class _Chunk(Chunk, gc=False):
    choices: list[_Choice] = msgspec.field(default_factory=list)  # type: ignore[assignment]


class Sglang(Engine):
    health_path = "/ready"  # its /health generates a token, and takes a second at least
    advice = Advice(
        no_add_on=None,
        ids_ignored="it ignores the ids in input_ids. Likely cause: an old SGLang, or a proxy",
        cached_tokens="start SGLang with --enable-cache-report",
        tool_parser="start SGLang with --tool-call-parser NAME",
        reasoning_parser="start SGLang with --reasoning-parser NAME",
        prefix_cache="start SGLang without --disable-radix-cache",
        events="start SGLang with --kv-events-config, or name its sockets with --kv-events",
    )
    load_adapter_path = "/load_lora_adapter"
    unload_adapter_path = "/unload_lora_adapter"
    load_metrics = LOAD_METRICS
    detokenize_options = MappingProxyType({"skip_special_tokens": False})
    prompt_id_options = _RETURN_IDS
    stateful_options = ("structured_outputs", "regex", "ebnf", "stop_regex", "echo", "return_token_ids")
    decode_events = staticmethod(decode_events)
    decode_chunk = staticmethod(msgspec.json.Decoder(_Chunk).decode)

    def __init__(self, info: WorkerInfo, checkpoint: Checkpoint) -> None:
        self._info = info
        self._id_count = min(checkpoint.vocabulary.size, _embedding_rows(checkpoint.config))
        # Some tokenizers have more tokens than the model's embedding table has rows.
        self._may_render_unknown_ids = self._id_count < checkpoint.vocabulary.size

    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        self._check_ids(outgoing)
        return write_request(outgoing, self._info)

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        return classify_status(status, error, _read_overflow)

    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> SmallestRequest:
        return SmallestRequest(route, model_name, ids, _prompt_fields)

    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        body = {**chat_fields(chat), "model": model_name}
        if chat.get("add_generation_prompt") is False and not chat.get("continue_final_message"):
            body["add_generation_prompt"] = False
        return await tokenize(prober, body)

    def _check_ids(self, outgoing: WorkerRequest) -> None:
        """SGLang checks no id, and its whole server exits on one beyond the model's embedding table."""
        options, prompt = outgoing.request.options, outgoing.prompt
        ids = [*(options.get("stop_token_ids") or ()), *map(int, options.get("logit_bias") or ())]
        needs_check = self._may_render_unknown_ids or isinstance(outgoing.request.input, PlainPrompts)
        if needs_check and prompt.mode is PromptMode.IDS:
            ids.append(max(prompt.ids, default=0))
        if (largest := max(ids, default=0)) >= self._id_count:
            raise RequestError(f"Token id {largest} is outside the model's vocabulary of {self._id_count}.")


def _embedding_rows(config: JsonObject) -> int:
    for holder in (config.get("text_config"), config):
        if isinstance(holder, dict) and isinstance(rows := holder.get("vocab_size"), int) and rows > 0:
            return rows
    return 1 << 32


def _read_overflow(message: str) -> ContextOverflowError | None:
    found = next(filter(None, (pattern.search(message) for pattern in _OVERFLOWS)), None)
    return ContextOverflowError(int(found["prompt"]), int(found["limit"])) if found else None


def _prompt_fields(route: WorkerRoute, ids: list[int]) -> JsonObject:
    if route is WorkerRoute.CHAT:
        return {"messages": DECOY, "input_ids": ids, **_RETURN_IDS}
    return {"prompt" if route is WorkerRoute.COMPLETIONS else "input": ids}
