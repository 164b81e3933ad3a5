"""What the rest of the router may ask of a model server, and the answers that engines have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.client.probe import Answer, Prober, UncheckableError
from warmroute.fleet.engines.info import AddOn, LoadReport
from warmroute.fleet.engines.metrics_page import LoadMetrics, read_metrics, read_start_time
from warmroute.fleet.engines.smallest import SmallestRequest, WholeReply
from warmroute.fleet.engines.worker_request import HandOver, WorkerCall, WorkerRequest
from warmroute.reply import Chunk
from warmroute.request import JsonObject, WorkerRoute
from warmroute.routing.cache.events import Batch

_ADAPTER_TIMEOUT_S = 300.0  # a worker may have to download the adapter
_TOKENIZE_TIMEOUT_S = 30.0


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    """What an operator can do about each thing that verification may find."""

    no_add_on: str | None  # None: there is no add-on for this engine
    ids_ignored: str
    cached_tokens: str
    tool_parser: str
    reasoning_parser: str
    prefix_cache: str
    events: str


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Detokenized(msgspec.Struct):
    prompt: str | None = None  # engines differ on the field's name
    text: str | None = None


class Engine(ABC):
    """One worker's engine, made anew whenever the worker is verified. Probes raise ProbeError."""

    advice: Advice
    health_path: str
    load_adapter_path: str
    unload_adapter_path: str
    load_metrics: LoadMetrics
    detokenize_options: Mapping[str, Any] = {}
    prompt_id_options: Mapping[str, Any]  # the options that make a whole reply list its prompt's ids
    stateful_options: tuple[str, ...]
    takes_packed_ids = False  # True if a long chat prompt can be sent as bytes, and needs no JSON
    takes_thinking_budget = False  # True if it is known to enforce `thinking_token_budget`
    stray_mark: str | None = None  # a control string that its stream parser leaves in a reply's text
    decode_chunk: Callable[[bytes], Chunk]  # msgspec's own decoder, so that a token costs no Python call
    decode_events: Callable[[bytes], Batch | None]  # gives None if the payload is garbled

    # Clients' requests

    @abstractmethod
    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        """Raises RequestError for what this engine cannot do. Claims the request's hand-over, if any."""

    @abstractmethod
    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        """What an error reply or error event means. `error` is its error object, or whatever came instead."""

    def read_hand_over(self, outgoing: WorkerRequest, body: bytes) -> HandOver | None:
        """The KV that a prefill worker's reply offers to a decode worker, if it offers any."""
        return None

    def stateful_option(self, options: JsonObject) -> str | None:
        """The name of an option that keeps another worker from continuing a broken stream from its text."""
        return next((name for name in self.stateful_options if options.get(name)), None)

    def read_prompt_ids(self, body: bytes) -> list[int] | None:
        reply = Answer("", 200, body).decode_if_possible(WholeReply)
        return reply.prompt_ids if reply else None

    async def set_adapter(self, prober: Prober, name: str, path: str | None) -> str | None:
        """Loads a LoRA adapter, or without a path unloads it. Returns why the worker refused, if it did."""
        route = self.load_adapter_path if path else self.unload_adapter_path
        body = {"lora_name": name} | ({"lora_path": path} if path else {})
        answer = await prober.ask(route, body, timeout_s=_ADAPTER_TIMEOUT_S)
        return None if answer.status == 200 else self._explain_adapter_refusal(answer)

    def _explain_adapter_refusal(self, answer: Answer) -> str:
        return answer.describe()

    # Monitoring

    async def read_add_on(self, prober: Prober) -> AddOn | None:
        return None

    async def read_pause(self, prober: Prober, timeout_s: float) -> bool | None:
        """Whether a trainer has paused it. None if it has no route for that."""
        return None

    async def read_report(self, prober: Prober) -> LoadReport:
        page = await read_metrics(prober)
        return LoadReport(read_start_time(page), self.load_metrics.read(page))

    # Verification. `encode`, `decode` and `render` raise UncheckableError if the worker will not say.

    @abstractmethod
    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> SmallestRequest: ...

    async def encode(self, prober: Prober, model_name: str, text: str) -> list[int]:
        return await tokenize(prober, {"model": model_name, "prompt": text, "add_special_tokens": False})

    async def decode(self, prober: Prober, model_name: str, ids: Sequence[int]) -> str:
        body = {"model": model_name, "tokens": list(ids), **self.detokenize_options}
        answer = await prober.ask("/detokenize", body, timeout_s=_TOKENIZE_TIMEOUT_S)
        reply = answer.decode_if_possible(_Detokenized) or _Detokenized()
        if (text := reply.text if reply.prompt is None else reply.prompt) is None:
            raise UncheckableError(answer.describe())
        return text

    @abstractmethod
    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        """The ids that the worker itself would make of a chat request."""


async def tokenize(prober: Prober, body: JsonObject) -> list[int]:
    answer = await prober.ask("/tokenize", body, timeout_s=_TOKENIZE_TIMEOUT_S)
    if answer.is_refusal:
        raise UncheckableError(answer.describe())
    return answer.decode(_Tokenized).tokens
