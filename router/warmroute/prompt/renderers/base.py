"""What the renderer asks of a prompt format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from warmroute.errors import RequestError
from warmroute.pacing import Interrupted
from warmroute.prompt.encoding.encoder import Segment
from warmroute.prompt.encoding.ids import Encoded
from warmroute.prompt.encoding.token_limit import TokenLimit
from warmroute.prompt.incremental.memo import Memo
from warmroute.prompt.incremental.text import TextSlot
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.request import JsonObject


class EncodeOptions(NamedTuple):
    """Ways to save work in `Format.encode`. They never change the ids, and a format may ignore them."""

    limit: TokenLimit | None  # refuse the prompt as soon as it is known to be far too long
    writes_json: bool  # False if nothing is expected to read `Encoded.ids_json`
    memo: Memo
    slot: TextSlot | None = None  # the previous turn's text, to be reused and replaced


class Format(ABC):
    name: str
    revision: int  # increase it whenever the same input gives other ids
    traits: TemplateTraits
    is_exact = True  # if not, the worker renders, and the ids only identify the prefix
    finds_literals = False  # whether it can tell that a worker would make a control token of some content
    fingerprint = ""  # whatever else decides the ids, such as a template
    unshown: frozenset[str] = frozenset({"documents"})  # which of tools and documents its prompts leave out
    unshown_of_calls: tuple[str, ...] = ()  # the same for the fields of a past message with calls

    @abstractmethod
    def encode(self, chat: Chat, options: EncodeOptions) -> Encoded:
        """Raises RequestError."""

    def unbilled_tokens(self, chat: Chat) -> int:
        return 0

    def pinned_arguments(self) -> JsonObject:
        """Template arguments that fix the date, so that a worker's clock does not affect its prompt."""
        return {}

    def reply_segments(self, chat: Chat, reasoning: str, content: str) -> Sequence[Segment] | None:
        """An unfinished reply with its markup, to append to the prompt. None if the markup is uncertain."""
        return None

    def suits_canary(self, chat: Chat) -> bool:
        """Whether stock vLLM is sure to render this chat as we do."""
        return False


@contextmanager
def library_errors(library: str) -> Iterator[None]:
    """Turns any failure of a model maker's rendering library into a refusal of the request."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, Interrupted):
        raise
    except BaseException as error:  # a panic in Rust code is not an Exception
        refusal = f"{library} refused the request"
        raise RequestError(f"{refusal}: {error}", param="messages", reason=f"{refusal}.") from error
