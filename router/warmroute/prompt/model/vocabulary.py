"""One interface to a tokenizer, whether it comes from a tokenizer.json, a GGUF or a rank file."""

import abc
import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType

import msgspec

from warmroute.errors import SetupError

# "Pure text" is text in which no added token is looked for. A TextEngine encodes it as
# `Vocabulary.encode_text` does.
TextEngine = Callable[[str], "array[int]"]


class UnknownFormatError(SetupError):
    """Tokenizer files that may be sound, but that only the checkpoint's own code can read."""


class AddedToken(msgspec.Struct, frozen=True):
    """A string that becomes one id before the rest of the text is encoded."""

    id: int
    special: bool = False
    lstrip: bool = False  # it swallows the whitespace before it
    rstrip: bool = False
    normalized: bool = False  # it is sought after normalization, and after the tokens that are not
    single_word: bool = False


class CutRule(msgspec.Struct, frozen=True):
    """Where pure text can be cut without changing its ids: between a `before` and an `after` character."""

    before: str  # the inside of a regular expression's character class
    after: str  # the characters themselves
    except_pairs: frozenset[str] = frozenset()
    # Classes of ASCII characters whose long runs lie within one pre-tokenized word. See
    # encoding/long_words.py.
    word_classes: tuple[str, ...] = ()
    # More `after` characters, for use once added tokens have been split off, since many of those contain
    # them.
    pure_after: str = ""
    pure_except_pairs: frozenset[str] = frozenset()
    groups_digits: bool = True  # digits are tokenized in groups, so no cut may fall between two


class LeadingMarker(msgspec.Struct, frozen=True):
    """What the tokenizer puts before a text, such as "▁", so that its first word is like later ones."""

    text: str
    unless_before: tuple[str, ...] = ()
    only_at_start: bool = False

    def before(self, text: str, *, at_start: bool) -> str:
        """Returns the text with the marker, if it gets one. For text at the start or after an added token."""
        is_left_out = text.startswith(self.unless_before) or (self.only_at_start and not at_start)
        return text if is_left_out else self.text + text


class Vocabulary(abc.ABC):
    """The reference tokenizer, and the facts about it that let `PromptEncoder` work piece by piece."""

    engine: str
    size: int
    fingerprint: str  # a digest of all that decides ids, and of nothing else
    prefix_ids: tuple[int, ...]  # what add_special_tokens puts before the text
    suffix_ids: tuple[int, ...] = ()
    unknown_id: int | None = None
    leading_marker: LeadingMarker | None = None
    # Defaults from the model maker's code, for a rank file whose folder does not configure them.
    named_tokens: Mapping[str, str] = MappingProxyType({})  # bos_token and eos_token
    ending_tokens: tuple[str, ...] = ()  # all that end a reply
    forces_cuts = False  # whether `forced_cuts` ever gives any
    cut_rule: CutRule | None  # None if no cut inside text is proved safe

    def __init__(self, added: Mapping[str, AddedToken], embedding_rows: int | None) -> None:
        self.added_tokens = {
            text: token
            for text, token in added.items()
            if embedding_rows is None or token.id < embedding_rows
        }
        # Tokens that the model has no embedding for, such as a text-only Gemma's image token, stay text.
        self.dropped_tokens = frozenset(added.keys() - self.added_tokens.keys())

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The reference ids: added tokens are recognised, and no BOS is added."""

    @abc.abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Pure text in the middle of a sequence: no added token, no leading marker, no forced cut."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    @abc.abstractmethod
    def token_text(self, token_id: int) -> str:
        """The token as the vocabulary spells it, such as "Ġthe"; empty for an unused id."""

    @abc.abstractmethod
    def token_id(self, token_text: str) -> int | None: ...

    def load_fast_engine(self) -> TextEngine | None:
        """A faster `encode_text`, not yet checked. It raises if that engine refuses this vocabulary."""
        return None

    def forced_cuts(self, text: str) -> list[int]:
        """The offsets at which the reference tokenizer splits a long text first. They change the ids."""
        return []

    def encodes_piecewise(self, text: str) -> bool:
        """Whether encoding the pieces between this text's added tokens gives the reference's ids."""
        return True


def digest(*parts: object) -> str:
    """A hash of JSON values that depends on neither key order nor any library's version."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(json.dumps(part, sort_keys=True, separators=(",", ":")).encode())
    return hasher.hexdigest()


def describe_added_tokens(tokens: Mapping[str, AddedToken]) -> dict[str, object]:
    return {text: msgspec.structs.astuple(token) for text, token in tokens.items()}


def check_embedding_rows(ordinary_ids: Iterable[int], embedding_rows: int | None, source: str) -> None:
    """Refuse a tokenizer whose ordinary tokens the model has no embedding for."""
    highest_id = max(ordinary_ids, default=None)
    if highest_id is None:
        raise SetupError(f"{source} holds no tokens")
    if embedding_rows is not None and highest_id >= embedding_rows:
        raise SetupError(
            f"{source} has ids up to {highest_id}, but vocab_size in config.json is {embedding_rows}: "
            "this is another model's tokenizer"
        )
