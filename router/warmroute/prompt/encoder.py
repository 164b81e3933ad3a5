"""Prompts to ids, doing only the work that is new.

A prompt is cut into windows of a few thousand characters, counted from its start, where a cut cannot change
the ids. Two prompts that begin alike therefore have the same windows, whose ids come from a cache.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import msgspec

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.prompt.encoding.cache import Fragment, FragmentCache
from warmroute.prompt.encoding.checked_engine import CheckedEngine
from warmroute.prompt.encoding.cuts import safe_cuts
from warmroute.prompt.encoding.long_words import PART_CHARS, encode_in_parts
from warmroute.prompt.encoding.splitter import TokenSplitter
from warmroute.prompt.vocabulary import Vocabulary

_WINDOW_CHARS = 4096
_LONGEST_UNBROKEN_CHARS = 8 << 20  # which can take 2 GB to tokenize


Segment = str | int  # text that is encoded alone and holds no control token, or an id
Markup = tuple[Segment, ...]  # segments that recur together, and so are cached as one


class Encoded(msgspec.Struct):
    ids: array[int]
    ids_json: bytes  # a JSON array

    @classmethod
    def of(cls, ids: list[int]) -> Encoded:
        return cls(array("I", ids), msgspec.json.encode(ids))


class PromptEncoder:
    """Safe to call from several threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        control_strings: frozenset[str],
        *,
        cache_bytes: int,
        fast: bool,
        window_chars: int = _WINDOW_CHARS,
    ) -> None:
        added = vocabulary.added_tokens
        controls = frozenset(text for text in control_strings if text in added)
        self._vocabulary = vocabulary
        self._window_chars = window_chars
        self._cache_bytes = cache_bytes
        self._cache = FragmentCache(cache_bytes)
        self._cuts = safe_cuts(vocabulary)
        self._splitter = TokenSplitter(added, controls)
        self._control_ids = frozenset(added[text].id for text in controls) - {vocabulary.unknown_id}
        self._respellings = self._respell_reachable(controls)
        self._engine = CheckedEngine(vocabulary, fast=fast, on_step_back=self._drop_cache)

    @property
    def engine(self) -> str:
        return self._engine.name

    @property
    def step_backs(self) -> int:
        return self._engine.step_backs

    @property
    def cache_bytes_used(self) -> int:
        return self._cache.used_bytes

    def encode(self, text: str, literal_at: Sequence[int] = ()) -> Encoded:
        """The reference's ids, except that control strings at these sorted offsets stay ordinary text."""
        step_backs = self.step_backs
        if not literal_at and not self._vocabulary.encodes_piecewise(text) and (whole := self._whole(text)):
            return _join([whole])
        fragments: list[Fragment] = []
        for start, end in pairwise([0, *self._vocabulary.forced_cuts(text), len(text)]):
            fragments += self._fragments(text[start:end], _offsets_within(literal_at, start, end))
        # After a step back, what the fast engine gave for the earlier windows is in doubt too.
        return _join(fragments) if step_backs == self.step_backs else self.encode(text, literal_at)

    def encode_segments(self, segments: Iterable[Segment | Markup]) -> Encoded:
        step_backs, cache, segments = self.step_backs, self._cache, list(segments)
        fragments: list[Fragment] = []
        for segment in segments:
            # Keys are tuples here, since a bare string is the key for text whose added tokens count.
            keys: Iterable[Markup]
            if isinstance(segment, tuple):
                keys = (segment,)
            elif isinstance(segment, int) or len(segment) <= self._window_chars:
                keys = ((segment,),)
            else:
                keys = ((window,) for window in self._pure_windows(segment))
            for key in keys:
                fragments.append(cache.get(key) or _kept(cache, key, self._encode_markup(key)))
        return _join(fragments) if step_backs == self.step_backs else self.encode_segments(segments)

    def encode_continuation(self, text: str) -> array[int]:
        """Pure text that goes on from earlier ids, and so gets no leading marker."""
        ids = array("I")
        for window in self._pure_windows(text):
            ids += self._encode_text(window)
        return ids

    def _encode_markup(self, markup: Markup) -> array[int]:
        ids = array("I")
        for segment in markup:
            ids.extend((segment,) if isinstance(segment, int) else self.encode_continuation(segment))
        return ids

    def _fragments(self, text: str, literal_at: Sequence[int]) -> Iterator[Fragment]:
        cache = self._cache
        for start, end in self._windows(text, literal_at):
            window = text[start:end]
            literals = _offsets_within(literal_at, start, end) if literal_at else ()
            if end == len(text) and end - start < self._window_chars:
                # The next turn will have a longer window here, so this one is not worth its memory.
                yield _fragment(self._encode_window(window, literals, start == 0))
            else:
                key = (window, literals, start == 0) if literals or start == 0 else window
                yield cache.get(key) or _kept(cache, key, self._encode_window(window, literals, start == 0))

    def _windows(self, text: str, literal_at: Sequence[int] = ()) -> Iterator[tuple[int, int]]:
        literals = frozenset(literal_at)
        start = 0
        while cut := self._cuts.search(text, start + self._window_chars):
            while cut and cut.start() in literals:
                cut = self._cuts.search(text, cut.end())
            if cut is None:
                break
            yield start, cut.start()
            start = cut.start()
        yield start, len(text)

    def _pure_windows(self, text: str) -> Iterator[str]:
        for chunk in (text[a:b] for a, b in pairwise([0, *self._vocabulary.forced_cuts(text), len(text)])):
            if self._vocabulary.cut_rule is None:  # a cut before an added token is no cut in pure text
                yield chunk
            else:
                yield from (chunk[start:end] for start, end in self._windows(chunk))

    def _encode_window(self, window: str, literal_at: Sequence[int], opens_prompt: bool) -> array[int]:
        ids, marker = array("I"), self._vocabulary.leading_marker
        for place, part in enumerate(self._splitter.split(window, literal_at)):
            if isinstance(part, int):
                ids.append(part)
            elif marker and (place or opens_prompt):
                ids += self._encode_text(marker.before(part, at_start=place == 0))
            else:
                ids += self._encode_text(part)
        return ids

    def _encode_text(self, text: str) -> array[int]:
        if len(text) > PART_CHARS:
            ids = encode_in_parts(text, self._vocabulary, self._encode_unbroken)
        else:
            ids = self._engine.encode(text)
        if not self._respellings:
            return ids
        return array("I", [new for id_ in ids for new in self._respellings.get(id_, (id_,))])

    def _encode_unbroken(self, text: str) -> array[int]:
        return self._engine.encode(_within_limit(text))

    def _whole(self, text: str) -> Fragment | None:
        """The reference's own ids, unless its normalizer has made a control token out of a look-alike."""
        ids = self._vocabulary.encode(_within_limit(text))
        spelled_count = sum(part in self._control_ids for part in self._splitter.split(text))
        return (
            _fragment(array("I", ids))
            if sum(id_ in self._control_ids for id_ in ids) <= spelled_count
            else None
        )

    def _respell_reachable(self, control_strings: Iterable[str]) -> dict[int, list[int]]:
        """Other ids for each control token that the model itself would make out of text. Most have none."""
        encode, respellings = self._vocabulary.encode_text, {}
        for text in control_strings:
            id_ = self._vocabulary.added_tokens[text].id
            if id_ in self._control_ids and id_ in encode(text):
                respellings[id_] = [part for character in text for part in encode(character)]
                if not self._control_ids.isdisjoint(respellings[id_]):
                    raise SetupError(
                        f"this vocabulary cannot spell its control token {text!r} as text; "
                        "--control-tokens-in-content tokens serves it without that protection"
                    )
        return respellings

    def _drop_cache(self) -> None:
        # A new object, so that a thread still at work with the fast engine fills only the abandoned one.
        self._cache = FragmentCache(self._cache_bytes)


def _within_limit(text: str) -> str:
    if len(text) > _LONGEST_UNBROKEN_CHARS:
        raise RequestError(
            f"The prompt has {len(text)} characters in a row that can only be tokenized at once; "
            f"the limit is {_LONGEST_UNBROKEN_CHARS}.",
            Fault.TOO_LARGE,
        )
    return text


def _offsets_within(offsets: Sequence[int], start: int, end: int) -> tuple[int, ...]:
    return tuple(at - start for at in offsets[bisect_left(offsets, start) : bisect_left(offsets, end)])


def _fragment(ids: array[int]) -> Fragment:
    return ids.tobytes(), msgspec.json.encode(ids.tolist())[1:-1] + b"," if ids else b""


def _kept(cache: FragmentCache, key: object, ids: array[int]) -> Fragment:
    fragment = _fragment(ids)
    cache.put(key, fragment)
    return fragment


def _join(fragments: list[Fragment]) -> Encoded:
    numbers = [fragment[1] for fragment in fragments if fragment[1]]
    if numbers:
        numbers[-1] = numbers[-1][:-1]
    return Encoded(array("I", b"".join([f[0] for f in fragments])), b"".join([b"[", *numbers, b"]"]))
