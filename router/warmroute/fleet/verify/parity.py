"""Compares a worker's vocabulary and rendering with the router's, through the engine's own routes."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Sequence

import msgspec
import xxhash

from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.base import Engine
from warmroute.prompt.comparing import shared_length
from warmroute.prompt.renderer import Renderer
from warmroute.request import Conversation, Prompt

_BATCH_IDS = 8192
_CONTEXT_TOKENS = 8
_PADDING = re.compile(r"\[PAD\d+\]")  # how GGUF files fill the rows that no token uses
_PLAIN_TEXT = 'Sphinx of black quartz, judge my vow.\n\n1. def f(x):\n    return {"é": 1234567}  # 你好，世界'


class Difference(msgspec.Struct, frozen=True):
    description: str
    same_text: bool  # only split into other tokens


class Parity:
    """One for each model: it keeps the router's side of the vocabulary comparison."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._vocabulary = renderer.checkpoint.vocabulary
        self._batch_digests: dict[int, int] = {}

    async def compare_vocabulary(self, prober: Prober, model_name: str, engine: Engine) -> Difference | None:
        """Has the worker decode every id."""
        decode = functools.partial(engine.decode, prober, model_name)
        for first in range(0, self._vocabulary.size, _BATCH_IDS):
            ids = range(first, min(first + _BATCH_IDS, self._vocabulary.size))
            if first not in self._batch_digests:
                self._batch_digests[first] = _digest(self._vocabulary.decode(list(ids)))
            if _digest(await decode(ids)) == self._batch_digests[first]:
                continue
            for comparable in await asyncio.to_thread(self._comparable, ids):
                if difference := await self._first_other_token(decode, comparable):
                    return difference
        return None

    def _comparable(self, ids: range) -> tuple[list[int], list[int]]:
        """The ordinary and the added ids that every decoder spells alike: no lone bytes, no padding."""
        added = {token.id for token in self._vocabulary.added_tokens.values()}
        texts = ((token, self._vocabulary.decode([token])) for token in ids)
        whole = [token for token, text in texts if "\ufffd" not in text and not _PADDING.fullmatch(text)]
        return [token for token in whole if token not in added], [token for token in whole if token in added]

    async def _first_other_token(
        self, decode: Callable[[Sequence[int]], Awaitable[str]], ids: list[int]
    ) -> Difference | None:
        if not ids:
            return None
        theirs = await decode(ids)
        ours = self._vocabulary.decode(ids)
        # Some tokenizers never show their special tokens.
        if _digest(theirs) in (_digest(ours), _digest(self._vocabulary.decode(ids, True))):
            return None
        if len(ids) == 1:
            return Difference(
                f"id {ids[0]} is {ours!r} for the router and {theirs[:80]!r} for the worker", False
            )
        for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]):
            if difference := await self._first_other_token(decode, half):
                return difference
        return None

    async def compare_text(self, prober: Prober, model_name: str, engine: Engine) -> Difference | None:
        theirs = await engine.encode(prober, model_name, _PLAIN_TEXT)
        return self._difference(self._vocabulary.encode(_PLAIN_TEXT), theirs)

    @functools.cached_property
    def canaries(self) -> list[tuple[Conversation, Prompt]]:
        return [(canary, self._renderer.render(canary)) for canary in self._renderer.canaries()]

    async def compare_canary(
        self,
        prober: Prober,
        model_name: str,
        conversation: Conversation,
        prompt: Prompt,
        timeout_s: float,
        engine: Engine,
    ) -> Difference | None:
        fields = {name: value for name, value in prompt.worker_fields.items() if value is not None}
        chat = {**fields, "messages": conversation.messages}
        return self._difference(prompt.ids.tolist(), await engine.render(prober, model_name, chat, timeout_s))

    def _difference(self, ours: list[int], theirs: list[int]) -> Difference | None:
        if ours == theirs:
            return None
        our_text, their_text = self._text(ours), self._text(theirs)
        same_text = our_text == their_text or self._unspaced(our_text) == self._unspaced(their_text)
        our_at = their_at = shared_length(ours, theirs)
        shared = shared_length(our_text, their_text)
        if not same_text and len(self._text(ours[: our_at + _CONTEXT_TOKENS // 2])) < shared:
            # That was a harmless split, well before the place that matters.
            our_at, their_at = self._token_at(ours, shared, our_at), self._token_at(theirs, shared, their_at)
        before = self._text(ours[max(our_at - _CONTEXT_TOKENS, 0) : our_at])
        shown = 1 if same_text else _CONTEXT_TOKENS
        return Difference(
            f"at token {our_at}, after {before!r}, the router has {self._quote(ours[our_at:][:shown])} "
            f"and the worker {self._quote(theirs[their_at:][:shown])}",
            same_text,
        )

    def _token_at(self, ids: Sequence[int], characters: int, start: int) -> int:
        return next(
            (i for i in range(start, len(ids)) if len(self._text(ids[: i + 1])) > characters), len(ids)
        )

    def _unspaced(self, text: str) -> str:
        """SentencePiece models mark a word's start after a control token or not, by a `legacy` flag."""
        if "▁" not in self._vocabulary.token_text(self._vocabulary.encode("a a")[-1]):
            return text
        for token in self._vocabulary.added_tokens:
            text = text.replace(token + " ", token)
        return text.removeprefix(" ")

    def _quote(self, ids: Sequence[int]) -> str:
        if not ids:
            return "nothing more"
        return f"{self._text(ids)!r} ({'from ' if len(ids) > 1 else ''}id {ids[0]})"

    def _text(self, ids: Sequence[int]) -> str:
        if all(0 <= token < self._vocabulary.size for token in ids):
            return self._vocabulary.decode(list(ids))
        return "".join(self._text([i]) if 0 <= i < self._vocabulary.size else f"<id {i}>" for i in ids)


def _digest(text: str) -> int:
    # Decoders disagree on spaces around special tokens and punctuation.
    return xxhash.xxh3_64_intdigest(text.replace(" ", "").encode())
