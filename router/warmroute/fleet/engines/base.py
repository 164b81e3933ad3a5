"""What the rest of the router may ask of a model server."""

from typing import Protocol

from warmroute.fleet.engines.call import Ask, HandOver, WorkerCall
from warmroute.fleet.engines.vllm.facts import Facts
from warmroute.request import JsonObject


class Engine(Protocol):
    """One for each worker."""

    def learn(self, facts: Facts) -> None: ...

    def write(self, ask: Ask) -> WorkerCall:
        """Raises RequestError for what this engine cannot do. Claims the ask's hand-over, if it has one."""

    def read_hand_over(self, ask: Ask, body: bytes) -> HandOver | None:
        """From the whole reply to a prefill leg. None if it holds none."""

    def stateful_option(self, options: JsonObject) -> str | None:
        """The name of an option with which a broken stream cannot go on from its text."""

    def prompt_id_options(self) -> JsonObject | None:
        """The options that make a whole reply tell its prompt's ids. None if none do."""

    def read_prompt_ids(self, body: bytes) -> list[int] | None: ...
