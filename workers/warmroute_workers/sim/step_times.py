"""How long one engine step takes."""

from typing import Annotated

from msgspec import Meta, Struct

_Seconds = Annotated[float, Meta(ge=0)]
# Up to this many tokens a step is bound by reading the weights, so each token adds little.
_MEMORY_BOUND_TOKENS = 256
KV_TOKEN_BYTES = 131_072  # of Llama-3.1-8B in BF16


class StepTimes(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults fit timings of a model of Llama-3.1-8B's shape, in BF16 on one H100."""

    step_s: Annotated[float, Meta(gt=0)] = 6.44e-3
    early_token_s: _Seconds = 5e-6  # each of the first 256 tokens of a step
    token_s: _Seconds = 2.4e-5  # each further token
    context_token_s: _Seconds = 4.37e-8  # each token that a decoding request attends to
    token_pair_s: _Seconds = 9e-10  # each pair of tokens in prefill attention
    tier_token_s: _Seconds = KV_TOKEN_BYTES / 25e9  # each token loaded from the CPU tier
    peer_token_s: _Seconds = KV_TOKEN_BYTES / 20e9  # each token copied from another worker

    def duration_s(self, tokens: int, decode_context_tokens: float, prefill_pairs: float) -> float:
        early = min(tokens, _MEMORY_BOUND_TOKENS)
        return (
            self.step_s
            + self.early_token_s * early
            + self.token_s * (tokens - early)
            + self.context_token_s * decode_context_tokens
            + self.token_pair_s * prefill_pairs
        )
