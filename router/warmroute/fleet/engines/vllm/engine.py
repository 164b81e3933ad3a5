"""vLLM behind the seam."""

import msgspec

from warmroute.fleet.engines.call import Ask, HandOver, WorkerCall
from warmroute.fleet.engines.vllm.facts import Facts
from warmroute.fleet.engines.vllm.request import read_hand_over, write_request
from warmroute.request import JsonObject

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


class _Echo(msgspec.Struct):
    prompt_token_ids: list[int]


class Vllm:
    def __init__(self) -> None:
        self._takes_priority = False
        self._hand_over_lease_s: float | None = None

    def learn(self, facts: Facts) -> None:
        add_on = facts.add_on
        self._takes_priority = bool(add_on and add_on.priority_policy)
        self._hand_over_lease_s = add_on.hand_over_lease_s if add_on else None

    def write(self, ask: Ask) -> WorkerCall:
        return write_request(ask, takes_priority=self._takes_priority)

    def read_hand_over(self, ask: Ask, body: bytes) -> HandOver | None:
        return read_hand_over(ask, body, self._hand_over_lease_s) if self._hand_over_lease_s else None

    def stateful_option(self, options: JsonObject) -> str | None:
        return next((name for name in _STATEFUL_OPTIONS if options.get(name)), None)

    def prompt_id_options(self) -> JsonObject | None:
        # Its own /tokenize takes another path than chat, and for gpt-oss gives another prompt.
        return {"return_token_ids": True}

    def read_prompt_ids(self, body: bytes) -> list[int] | None:
        try:
            return msgspec.json.decode(body, type=_Echo).prompt_token_ids
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
