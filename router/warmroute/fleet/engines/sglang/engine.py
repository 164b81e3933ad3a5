"""SGLang behind the seam."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.failures import WorkerError, classify_status
from warmroute.fleet.client.probe import Answer, Prober, UncheckableError
from warmroute.fleet.engines.base import ADAPTER_TIMEOUT_S, Advice
from warmroute.fleet.engines.info import AddOn, Report, WorkerInfo
from warmroute.fleet.engines.metrics_page import read_metrics
from warmroute.fleet.engines.sglang.events import decode_events
from warmroute.fleet.engines.sglang.info import read_report
from warmroute.fleet.engines.sglang.request import PROMPT_IDS_OPTION, RANK_HEADER, chat_fields, write_request
from warmroute.fleet.engines.smallest import DECOY, Outcome, SmallestRequest
from warmroute.fleet.engines.worker_request import HandOver, WorkerCall, WorkerRequest
from warmroute.prompt.model.checkpoint import Checkpoint
from warmroute.reply import Choice, Chunk, WorkerUsage
from warmroute.request import JsonObject, PlainPrompts, PromptMode, WorkerRoute

_STATEFUL_OPTIONS = ("structured_outputs", "regex", "ebnf", "stop_regex", "echo", "return_token_ids")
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


class _EchoingChoice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class _WholeReply(msgspec.Struct):
    usage: WorkerUsage | None = None
    choices: list[_EchoingChoice] = []

    @property
    def prompt_ids(self) -> list[int] | None:
        return self.choices[0].prompt_token_ids if self.choices else None


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Detokenized(msgspec.Struct):
    text: str


class _OneToken(SmallestRequest, frozen=True):
    def headers(self, rank: int | None) -> dict[str, str]:
        return {} if rank is None else {RANK_HEADER: str(rank)}

    def fields(self, salt: str) -> JsonObject:
        if self.route is WorkerRoute.CHAT:
            prompt = {"messages": DECOY, "input_ids": self.ids, PROMPT_IDS_OPTION: True}
            return {**prompt, "max_tokens": 1, "cache_salt": salt}
        if self.route is WorkerRoute.COMPLETIONS:
            return {"prompt": self.ids, "max_tokens": 1, "cache_salt": salt}
        return {"input": self.ids}

    def read(self, answer: Answer) -> Outcome:
        reply = answer.decode(_WholeReply)
        return Outcome(reply.usage, reply.prompt_ids)


class Sglang:
    health_path = "/ready"  # its /health generates a token, and takes a second at least
    takes_packed_ids = False
    advice = Advice(
        no_add_on=None,
        ids_ignored="it ignores the ids in input_ids. Likely cause: an old SGLang, or a proxy",
        cached_tokens="start SGLang with --enable-cache-report",
        tool_parser="start SGLang with --tool-call-parser NAME",
        reasoning_parser="start SGLang with --reasoning-parser NAME",
        prefix_cache="start SGLang without --disable-radix-cache",
        events="start SGLang with --kv-events-config, or name its sockets with --kv-events",
    )
    decode_events = staticmethod(decode_events)
    decode_chunk = staticmethod(msgspec.json.Decoder(_Chunk).decode)

    def __init__(self, info: WorkerInfo, checkpoint: Checkpoint) -> None:
        self._info = info
        self._id_count = min(checkpoint.vocabulary.size, _model_rows(checkpoint.config))
        # Some tokenizers have tokens that the model has no row for.
        self._may_render_strays = self._id_count < checkpoint.vocabulary.size

    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        self._check_ids(outgoing)
        return write_request(outgoing, self._info)

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        return classify_status(status, error, _read_overflow)

    def read_hand_over(self, outgoing: WorkerRequest, body: bytes) -> HandOver | None:
        return None

    def stateful_option(self, options: JsonObject) -> str | None:
        return next((name for name in _STATEFUL_OPTIONS if options.get(name)), None)

    def prompt_id_options(self) -> JsonObject | None:
        return {PROMPT_IDS_OPTION: True}

    def read_prompt_ids(self, body: bytes) -> list[int] | None:
        reply = Answer("", 200, body).decode_if_possible(_WholeReply)
        return reply.prompt_ids if reply else None

    async def set_adapter(self, prober: Prober, name: str, path: str | None) -> str | None:
        route = "/load_lora_adapter" if path else "/unload_lora_adapter"
        body = {"lora_name": name} | ({"lora_path": path} if path else {})
        answer = await prober.ask(route, body, timeout_s=ADAPTER_TIMEOUT_S)
        return None if answer.status == 200 else answer.describe()

    async def read_add_on(self, prober: Prober) -> AddOn | None:
        return None

    async def read_report(self, prober: Prober) -> Report:
        return read_report(await read_metrics(prober))

    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> SmallestRequest:
        return _OneToken(route, model_name, ids, render_version)

    async def encode(self, prober: Prober, model_name: str, text: str) -> list[int]:
        return await _tokenize(prober, {"model": model_name, "prompt": text, "add_special_tokens": False})

    async def decode(self, prober: Prober, model_name: str, ids: Sequence[int]) -> str:
        body = {"model": model_name, "tokens": list(ids), "skip_special_tokens": False}
        answer = await prober.ask("/detokenize", body, timeout_s=30.0)
        if (reply := answer.decode_if_possible(_Detokenized)) is None:
            raise UncheckableError(answer.describe())
        return reply.text

    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        body = {**chat_fields(chat), "model": model_name}
        if chat.get("add_generation_prompt") is False and not chat.get("continue_final_message"):
            body["add_generation_prompt"] = False
        return await _tokenize(prober, body)

    def _check_ids(self, outgoing: WorkerRequest) -> None:
        """SGLang checks no id, and its whole server exits on one that the model has no row for."""
        options, prompt = outgoing.request.options, outgoing.prompt
        ids = [*(options.get("stop_token_ids") or ()), *map(int, options.get("logit_bias") or ())]
        is_suspect = self._may_render_strays or isinstance(outgoing.request.input, PlainPrompts)
        if is_suspect and prompt.mode is PromptMode.IDS:
            ids.append(max(prompt.ids, default=0))
        if (largest := max(ids, default=0)) >= self._id_count:
            raise RequestError(f"Token id {largest} is outside the model's vocabulary of {self._id_count}.")


def _model_rows(config: JsonObject) -> int:
    for holder in (config.get("text_config"), config):
        if isinstance(holder, dict) and isinstance(rows := holder.get("vocab_size"), int) and rows > 0:
            return rows
    return 1 << 32


def _read_overflow(message: str) -> ContextOverflowError | None:
    found = next(filter(None, (pattern.search(message) for pattern in _OVERFLOWS)), None)
    return ContextOverflowError(int(found["prompt"]), int(found["limit"])) if found else None


async def _tokenize(prober: Prober, body: JsonObject) -> list[int]:
    answer = await prober.ask("/tokenize", body, timeout_s=30.0)
    if answer.is_refusal:
        raise UncheckableError(answer.describe())
    return answer.decode(_Tokenized).tokens
