"""vLLM as an engine."""

import contextlib
import re
import sys
from typing import Any

import msgspec

from warmroute.errors import ContextOverflowError, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError, WorkerPausedError, classify_status
from warmroute.fleet.client.probe import Answer, Prober, UncheckableError
from warmroute.fleet.engines.base import Advice, Engine, tokenize
from warmroute.fleet.engines.info import AddOn, WorkerInfo
from warmroute.fleet.engines.smallest import DECOY, SmallestRequest, WholeReply, one_token_fields
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.fleet.engines.vllm.info import LOAD_METRICS, read_add_on
from warmroute.fleet.engines.vllm.request import VERSION_HEADER, Abilities, read_hand_over, write_request
from warmroute.fleet.engines.worker_request import HandOver, WorkerCall, WorkerRequest
from warmroute.reply import Chunk
from warmroute.request import JsonObject, WorkerRoute

# vLLM refuses a thinking budget unless the reasoning parser names the marks around a thought. These do.
_BUDGET_PARSERS = frozenset(
    {
        *("qwen3", "deepseek_r1", "deepseek_v4", "deepseek_v41", "glm45", "kimi_k2", "mistral", "gemma4"),
        *("minimax_m2", "minimax_m3", "nemotron_v3", "hy_v3", "ling3"),
    }
)
# By reasoning parser. gpt-oss's is left after a continued message, and MiniMax's before an answer with no
# thought (until vLLM 0.32 at least).
_STRAY_MARKS = {"openai_gptoss": "<|return|>", "minimax_m3": "</mm:think>"}
_FIRST_WITH_STREAM_INTERVAL = (0, 32)
_CONTEXT_LIMIT = re.compile(r"maximum (?:context|model) length (?:is |of |\()(\d{1,12})")
_PROMPT_LENGTH = re.compile(r"\b(\d{1,12}) input tokens|(?:Input length \(|prompt \(length )(\d{1,12})")
# The sure way to learn a prompt's ids: /tokenize is other code, and for gpt-oss gives other ids.
_RETURN_IDS = {"return_token_ids": True}


class _Pause(msgspec.Struct):
    is_paused: bool


class Vllm(Engine):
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
    load_adapter_path = "/v1/load_lora_adapter"
    unload_adapter_path = "/v1/unload_lora_adapter"
    load_metrics = LOAD_METRICS
    prompt_id_options = _RETURN_IDS
    stateful_options = (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("structural_tag", "bad_words", "logits_processors"),
        *("echo", "return_token_ids", "return_tokens_as_token_ids"),  # the reply is more than its text
    )
    decode_events = staticmethod(decode_batch_lazily)
    decode_chunk = staticmethod(msgspec.json.Decoder(Chunk).decode)

    def __init__(self, info: WorkerInfo | None) -> None:
        self._abilities = _abilities(info) if info else Abilities()
        self.takes_packed_ids = self._abilities.takes_packed_ids
        parser = info.parsers.reasoning if info and info.parsers else None
        self.takes_thinking_budget = parser in _BUDGET_PARSERS
        self.stray_mark = _STRAY_MARKS.get(parser or "")
        self._hand_over_lease_s = info.add_on.hand_over_lease_s if info and info.add_on else None

    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        return write_request(outgoing, self._abilities)

    def read_hand_over(self, outgoing: WorkerRequest, body: bytes) -> HandOver | None:
        return read_hand_over(outgoing, body, self._hand_over_lease_s) if self._hand_over_lease_s else None

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        message = error.get("message") if isinstance(error, dict) else error
        if status == 404 and message == "Not Found":  # a missing route; for a missing model it gives the name
            return RequestError(
                "This model does not serve this route: vLLM either generates or embeds or scores. "
                "It takes token ids only with --enable-scale-out.",
                param="model",
            )
        if status == 503 and isinstance(error, dict) and str(message).startswith("Generation is paused"):
            return WorkerPausedError(error)
        if status == 409:
            return WorkerError(FailureKind.OTHER_VERSION, "refused our render_version")
        return classify_status(status, error, _read_overflow)

    def _explain_adapter_refusal(self, answer: Answer) -> str:
        if answer.status == 404 and b'"detail"' in answer.body:  # a missing route, not a missing adapter
            return (
                "it loads no adapters; start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            )
        return answer.describe()

    async def read_add_on(self, prober: Prober) -> AddOn | None:
        return await read_add_on(prober)

    async def read_pause(self, prober: Prober, timeout_s: float) -> bool | None:
        answer = await prober.ask("/is_paused", timeout_s=timeout_s)
        return None if answer.is_refusal else answer.decode(_Pause).is_paused

    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> SmallestRequest:
        return SmallestRequest(route, model_name, ids, _prompt_fields, {VERSION_HEADER: render_version})

    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        body = {**chat, "model": model_name}
        with contextlib.suppress(UncheckableError):
            return await tokenize(prober, body)
        answer = await prober.ask(
            WorkerRoute.CHAT, body | one_token_fields() | _RETURN_IDS, timeout_s=timeout_s
        )
        if answer.is_refusal or (ids := answer.decode(WholeReply).prompt_ids) is None:
            raise UncheckableError(answer.describe() if answer.is_refusal else "it does not return ids")
        return ids


def _abilities(info: WorkerInfo) -> Abilities:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", info.engine_version or "")
    return Abilities(
        takes_priority=bool(info.priority_sign),
        takes_interval=found is not None and (int(found[1]), int(found[2])) >= _FIRST_WITH_STREAM_INTERVAL,
        takes_packed_ids=bool(info.add_on and info.add_on.packed_ids) and sys.byteorder == "little",
        parsers=info.parsers,
    )


def _prompt_fields(route: WorkerRoute, ids: list[int]) -> JsonObject:
    if route is WorkerRoute.CHAT:
        return {"messages": DECOY, "kv_transfer_params": {"prompt_token_ids": ids}, **_RETURN_IDS}
    if route is WorkerRoute.COMPLETIONS:
        return {"prompt": ids, **_RETURN_IDS}
    return {"input": ids} if route is WorkerRoute.EMBEDDINGS else {"query": "one", "documents": ["two"]}


def _read_overflow(message: str) -> ContextOverflowError | None:
    limit, length = _CONTEXT_LIMIT.search(message), _PROMPT_LENGTH.search(message)
    if not limit:
        return None
    # vLLM refuses a very long text without counting its tokens.
    return ContextOverflowError(int(length[1] or length[2]) if length else int(limit[1]) + 1, int(limit[1]))
