"""The simulated model: which tokens follow a prompt, and what vLLM's parsers make of each."""

import enum
import functools
import itertools
import string
from array import array
from collections.abc import Iterator, Sequence

import msgspec
import xxhash

from warmroute.errors import SetupError
from warmroute.prompt.renderer import Renderer
from warmroute_workers.sim.server.script import Reply

REPLY_TOKENS = 64
_REASONING_TOKENS = 16
_THINK, _THINK_END = "<think>", "</think>"
_WORDS = """
the of and to in is it that for on with as be at by this have from or not are was we you can will one all
time answer question step worker cache token block model request reply turn word text long short first last
next new quick brown fox over dog read write run say tell about more again file line test result world city
"""


class Kind(enum.Enum):
    CONTENT = "content"
    REASONING = "reasoning"
    CALL = "call"  # the token after which the parser knows the tool's name, which is its text
    ARGUMENTS = "arguments"
    MARKUP = "markup"  # the parsers swallow it
    END = "end"  # the end-of-sequence token


_WITH_TEXT = (Kind.CONTENT, Kind.REASONING, Kind.ARGUMENTS)


class Token(msgspec.Struct, frozen=True, gc=False):
    id: int
    kind: Kind
    text: str = ""


class Writer:
    def __init__(self, renderer: Renderer, *, parses_reasoning: bool) -> None:
        self._vocabulary = renderer.checkpoint.vocabulary
        self._encoder = renderer.encoder
        self._parses_reasoning = parses_reasoning
        self._can_think = _THINK in self._vocabulary.added_tokens
        self._end = Token(next(iter(renderer.stop_ids), 0), Kind.END)
        self._words = self._single_tokens([f" {word}" for word in _WORDS.split()])
        self._line_start_words = self._single_tokens(_WORDS.split())
        if len(self._words) < 4:
            self._words = self._line_start_words = self._letters()
        if not self._words:
            raise SetupError("the simulated worker needs a vocabulary with Latin letters")
        self._starts_line = functools.lru_cache(4096)(self._follows_break)

    def improvise(
        self, prompt: "array[int]", *, choice: int, chat: bool, thinking: bool, least_tokens: int
    ) -> Iterator[Token]:
        """Words that depend on nothing but the ids before them, be those the prompt's or the reply's.

        So a reply that is broken off, and goes on elsewhere as part of the prompt, comes out the same.
        """
        context = _Context(prompt[:-REPLY_TOKENS], choice)
        written = 0  # how many of the last tokens are this model's own
        for token_id in prompt[-REPLY_TOKENS:]:
            written = written + 1 if self._next_word(context).id == token_id else 0
            context.add(token_id)
        before = self.text(prompt[: len(prompt) - written][-8:]).rstrip() if chat else ""
        opens = thinking and self._can_think and not written and not before.endswith((_THINK, _THINK_END))
        if opens:
            yield from map(context.take, self._thought_markup(f"{_THINK}\n"))
        if opens or before.endswith(_THINK):
            for _ in range(written, _REASONING_TOKENS):
                word = self._next_word(context)
                yield context.take(Token(word.id, self._reasoning_kind, word.text))
            yield from map(context.take, self._thought_markup(f"\n{_THINK_END}\n\n"))
            written = 0
        for _ in range(max(REPLY_TOKENS - written, least_tokens)):
            yield context.take(self._next_word(context))
        yield self._end

    def recite(self, reply: Reply, prompt: "array[int]") -> list[Token]:
        """A scripted reply, less the start of it that the prompt already ends with."""
        tokens: list[Token] = []
        last_part: list[Token] = []
        if reply.reasoning:
            last_part = self._spell(reply.reasoning, self._reasoning_kind)
            tokens += self._thought_markup(f"{_THINK}\n") + last_part
            if reply.text or reply.tool_calls or not reply.cut:
                tokens += self._thought_markup(f"\n{_THINK_END}\n\n")
        if reply.text:
            last_part = self._spell(reply.text, Kind.CONTENT)
            tokens += last_part
        for position, call in enumerate(reply.tool_calls, 1):
            text = call.arguments if isinstance(call.arguments, str) else _json(call.arguments)
            last_part = self._spell(text, Kind.ARGUMENTS)
            *opening, named = self._markup(f'<tool_call>\n{{"name": {_json(call.name)}, "arguments": ')
            tokens += [*opening, Token(named.id, Kind.CALL, call.name), *last_part]
            if position < len(reply.tool_calls) or not reply.cut:
                tokens += self._markup("}\n</tool_call>")
        tokens = tokens[: len(tokens) - len(last_part) // 2] if reply.cut else tokens
        ids = array("I", [token.id for token in tokens])
        said = next((count for count in range(len(ids), 0, -1) if prompt[-count:] == ids[:count]), 0)
        return tokens[said:] if reply.cut and tokens[said:] else [*tokens[said:], self._end]

    def garble(self, tokens: Sequence[Token]) -> list[Token]:
        """The reply that wrong KV gives: each word is replaced by another."""
        words = self._words
        others = [words[-1] if token.id == words[0].id else words[0] for token in tokens]
        return [
            Token(other.id, token.kind, other.text) if token.kind in _WITH_TEXT else token
            for token, other in zip(tokens, others, strict=True)
        ]

    def text(self, ids: Sequence[int]) -> str:
        # A prompt with media holds ids that stand for it, beyond the vocabulary.
        return self._vocabulary.decode([each for each in ids if each < self._vocabulary.size])

    @property
    def _reasoning_kind(self) -> Kind:
        return Kind.REASONING if self._parses_reasoning else Kind.CONTENT

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode_continuation(text).tolist()

    def _next_word(self, context: "_Context") -> Token:
        words = (self._starts_line(context.last_id) and self._line_start_words) or self._words
        return words[context.digest() % len(words)]

    def _follows_break(self, token_id: int) -> bool:
        text = self.text([token_id])
        return text.endswith("\n") or text in self._vocabulary.added_tokens

    def _single_tokens(self, texts: Sequence[str]) -> list[Token]:
        encoded = [(text, self._encode(text)) for text in texts]
        return [
            Token(ids[0], Kind.CONTENT, text)
            for text, ids in encoded
            if len(ids) == 1 and self.text(ids).strip() == text.strip()
        ]

    def _letters(self) -> list[Token]:
        """For a vocabulary without words: letters of which no two merge."""
        kept: list[Token] = []
        for letter in self._single_tokens(string.ascii_lowercase):
            pairs = [pair for other in (*kept, letter) for pair in ((letter, other), (other, letter))]
            if all(self._encode(left.text + right.text) == [left.id, right.id] for left, right in pairs):
                kept.append(letter)
        return kept

    def _markup(self, text: str) -> list[Token]:
        return [Token(token_id, Kind.MARKUP) for token_id in self._vocabulary.encode(text)]

    def _thought_markup(self, text: str) -> list[Token]:
        if self._parses_reasoning:
            return self._markup(text)
        return self._spell(text, Kind.CONTENT, self._vocabulary.encode(text))

    def _spell(self, text: str, kind: Kind, ids: Sequence[int] | None = None) -> list[Token]:
        """Splits the text into tokens. A character that spans several tokens becomes the text of the last."""
        ids = self._encode(text) if ids is None else ids
        anchor = self._words[0].id  # decoded first, since a decoder may drop a leading space
        skipped = len(self.text([anchor]))
        ends, pending = [0], [anchor]
        for token_id in ids[:-1]:
            piece = self.text([*pending, token_id])[skipped:]
            whole = text.startswith(piece, ends[-1]) or len(pending) > 4
            ends.append(ends[-1] + len(piece) * whole)
            pending = [anchor] if whole else [*pending, token_id]
        spans = itertools.pairwise([*ends, len(text)])
        return [Token(each, kind, text[start:end]) for each, (start, end) in zip(ids, spans, strict=False)]


class _Context:
    """A running hash of ids, which does not depend on how they arrive."""

    def __init__(self, ids: "array[int]", seed: int) -> None:
        self._hash = xxhash.xxh64(ids.tobytes(), seed)
        self.digest = self._hash.intdigest
        self.last_id = ids[-1] if ids else 0

    def add(self, token_id: int) -> None:
        self._hash.update(array("I", [token_id]).tobytes())
        self.last_id = token_id

    def take(self, token: Token) -> Token:
        self.add(token.id)
        return token


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
