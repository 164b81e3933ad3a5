"""The size at which we stop rendering and counting a prompt that cannot fit the context."""

from typing import NamedTuple

from warmroute.errors import ContextOverflowError

# A prompt that is only somewhat too long is counted in full, since agents use the count in the error to
# decide how much to compact.
_SPARE_TOKENS = 100_000
_MAX_CHARS_PER_TOKEN = 8  # twice what prose and code have


class TokenLimit(NamedTuple):
    context_tokens: int

    @property
    def max_tokens(self) -> int:
        return 2 * self.context_tokens + _SPARE_TOKENS

    def needs_rough_count(self, chars: int) -> bool:
        """Whether so much text is worth a rough count, in constant memory, before any other work."""
        return chars > _MAX_CHARS_PER_TOKEN * self.max_tokens

    def check(self, token_count: int) -> None:
        if token_count > self.max_tokens:
            raise ContextOverflowError(token_count, self.context_tokens, at_least=True)
