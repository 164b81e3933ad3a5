"""What the renderer asks of a prompt format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from warmroute.prompt.encoding.encoder import Encoded, Segment
from warmroute.prompt.messages.chat import Chat, TemplateTraits
from warmroute.request import JsonObject


class Format(ABC):
    name: str
    revision: int  # raised whenever the same input gives other ids
    traits: TemplateTraits
    is_exact = True  # if not, the worker renders, and the ids only identify the prefix
    fingerprint = ""  # whatever else decides the ids, such as a template

    @abstractmethod
    def encode(self, chat: Chat) -> Encoded:
        """Raises RequestError."""

    def unbilled_tokens(self, chat: Chat) -> int:
        return 0

    def spells_control_string(self, chat: Chat) -> bool | None:
        """Whether content would become a control token if the worker rendered it. None if unknown."""
        return None

    def pinned_arguments(self) -> JsonObject:
        """Template arguments that keep a worker's clock out of what it renders."""
        return {}

    def reply_segments(self, chat: Chat, reasoning: str, content: str) -> Sequence[Segment] | None:
        """An unfinished reply as it follows the prompt. None where its markup is not certain."""
        return None

    def suits_canary(self, chat: Chat) -> bool:
        """Whether stock vLLM is sure to render this chat as we do."""
        return False
