"""One request, as the simulated engine keeps it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class EngineRequest(Struct, eq=False):
    prompt_tokens: int
    output_tokens: int
    # One for every `Engine.hash_tokens` of prompt and output. Blocks past the last are not cached.
    block_hashes: Sequence[int]
    owner: Any = None
    reads_cache: bool = True  # vLLM recomputes a prompt whose logprobs are asked for
    cached_tokens: int | None = None  # known once it is first scheduled
    generated_tokens: int = 0
    computed_tokens: int = 0
    # Decoding needs no bookkeeping until `computed_tokens` reaches this.
    next_stop: int = 0
    priority: int = 0  # lower goes first, if the engine has the priority policy
    keeps_blocks: bool = False  # a prefill leg: its blocks stay held until `Engine.release`
    handed_over: bool = False  # a decode leg: it copies what the GPU lacks from a prefill worker
    loaded_tokens: int = 0  # from the CPU tier or the prefill worker
    pulled_tokens: int = 0  # into the CPU tier, from a peer's
    place_in_line: tuple[int, int] = (0, 0)

    @property
    def known_tokens(self) -> int:
        """All that must be computed before its next token. After a preemption, that includes its output."""
        return self.prompt_tokens + self.generated_tokens
