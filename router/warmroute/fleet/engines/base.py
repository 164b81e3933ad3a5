"""What the rest of the router may ask of a model server."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.info import AddOn, Report
from warmroute.fleet.engines.smallest import SmallestRequest
from warmroute.fleet.engines.worker_request import HandOver, WorkerCall, WorkerRequest
from warmroute.reply import Chunk
from warmroute.request import JsonObject, WorkerRoute
from warmroute.routing.cache.events import Batch

ADAPTER_TIMEOUT_S = 300.0  # a worker may have to download it


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    """What an operator can do about each thing that verification may find."""

    no_add_on: str | None  # None: this engine has none to add
    ids_ignored: str
    cached_tokens: str
    tool_parser: str
    reasoning_parser: str
    prefix_cache: str
    events: str


class Engine(Protocol):
    """One worker's engine, made anew whenever its facts are read. Probes raise ProbeError."""

    health_path: str
    advice: Advice
    takes_packed_ids: bool  # and so needs no JSON for a long chat prompt

    # Clients' requests

    def write(self, outgoing: WorkerRequest) -> WorkerCall:
        """Raises RequestError for what this engine cannot do. Claims the ask's hand-over, if it has one."""

    @property
    def decode_chunk(self) -> Callable[[bytes], Chunk]:
        """Fetched once for each request, so that a token costs no call of ours."""

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        """What an error reply or an error event means."""

    def read_hand_over(self, outgoing: WorkerRequest, body: bytes) -> HandOver | None:
        """From the whole reply to a prefill leg. None if it holds none."""

    def stateful_option(self, options: JsonObject) -> str | None:
        """The name of an option with which a broken stream cannot go on from its text."""

    def prompt_id_options(self) -> JsonObject | None:
        """The options that make a whole reply tell its prompt's ids. None if none do."""

    def read_prompt_ids(self, body: bytes) -> list[int] | None: ...

    async def set_adapter(self, prober: Prober, name: str, path: str | None) -> str | None:
        """Loads a LoRA adapter, or without a path unloads it. Returns the worker's objection, if any."""

    # Watching it

    async def read_add_on(self, prober: Prober) -> AddOn | None: ...

    async def read_report(self, prober: Prober) -> Report: ...

    def decode_events(self, payload: bytes) -> Batch | None:
        """None if the payload is garbled."""

    # Verifying it. The last three raise UncheckableError if the worker will not say.

    def smallest_request(
        self, route: WorkerRoute, model_name: str, ids: list[int], render_version: str
    ) -> SmallestRequest: ...

    async def encode(self, prober: Prober, model_name: str, text: str) -> list[int]: ...

    async def decode(self, prober: Prober, model_name: str, ids: Sequence[int]) -> str: ...

    async def render(self, prober: Prober, model_name: str, chat: JsonObject, timeout_s: float) -> list[int]:
        """The ids that it would itself give a request in the router's chat dialect."""
