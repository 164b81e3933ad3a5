"""Prompts to ids, doing only the work that is new.

A prompt is cut into windows of a few thousand characters, counted from its start, where a cut cannot change
the ids. Two prompts that begin alike therefore have the same windows, whose ids come from a cache.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.pacing import pace
from warmroute.prompt.encoding.cache import Fragment, FragmentCache
from warmroute.prompt.encoding.checked_engine import CheckedEngine
from warmroute.prompt.encoding.cuts import cut_pure_text, safe_cuts
from warmroute.prompt.encoding.ids import Encoded, IdWriter, WindowEnd, fragment_of
from warmroute.prompt.encoding.long_words import PART_CHARS, encode_in_parts
from warmroute.prompt.encoding.splitter import TokenSplitter, search_paced
from warmroute.prompt.encoding.token_limit import TokenLimit
from warmroute.prompt.model.vocabulary import Vocabulary

_WINDOW_CHARS = 4096
_LONGEST_UNBROKEN_CHARS = 8 << 20  # which can take 2 GB to tokenize
# A longer text fits no context, and caching it would only push other prompts out.
_LONGEST_KEPT_CHARS = 8 << 20
_LONGEST_KEPT_WINDOW_CHARS = 1 << 20
_SLICE_ERROR_TOKENS = 32  # what cutting a word or a control string at each end of a slice can add
_FRAGMENTS_AT_ONCE = 64
_PARTS_PER_PACE = 16


Segment = str | int  # text that is encoded alone and holds no control token, or an id
Markup = tuple["Segment | Markup", ...]  # segments that recur together, and so are cached as one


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
        self._text_ids_of_controls = self._find_text_ids(controls)
        self._engine = CheckedEngine(vocabulary, fast=fast, on_fall_back=self._drop_cache)

    @property
    def engine(self) -> str:
        return self._engine.name

    @property
    def fallback_count(self) -> int:
        return self._engine.fallback_count

    @property
    def cache_bytes_used(self) -> int:
        return self._cache.used_bytes

    def encode(
        self,
        text: str,
        literal_at: Sequence[int] = (),
        limit: TokenLimit | None = None,
        *,
        writes_json: bool = True,
    ) -> Encoded:
        """The reference's ids, except that control strings at the sorted offsets `literal_at` stay text."""
        fallback_count, writer = self.fallback_count, IdWriter(limit, writes_json=writes_json)
        self._check_roughly(text, literal_at, limit)
        if not literal_at and not self._vocabulary.encodes_piecewise(text) and (whole := self._whole(text)):
            writer.add_ids(whole)
            return writer.finish()
        is_kept = len(text) <= _LONGEST_KEPT_CHARS
        for start, end in pairwise([0, *self._vocabulary.forced_cuts(text), len(text)]):
            self._write(writer, text[start:end], _offsets_within(literal_at, start, end), is_kept=is_kept)
        if (
            fallback_count != self.fallback_count
        ):  # the fast engine's ids for earlier windows may be wrong too
            return self.encode(text, literal_at, limit, writes_json=writes_json)
        encoded = writer.finish()
        encoded.has_literals = bool(literal_at)
        return encoded

    def encode_rest(
        self,
        beginning: tuple[Encoded, WindowEnd] | None,
        text: str,
        literal_at: Sequence[int],
        limit: TokenLimit | None,
        *,
        writes_json: bool = True,
    ) -> tuple[Encoded, list[WindowEnd]] | None:
        """Like `encode`, for an earlier prompt up to one of its window ends (`beginning`) followed by `text`.

        Also returns the new window ends. Returns None if this tokenizer must see the whole prompt.
        """
        if self._vocabulary.forces_cuts or not self._vocabulary.encodes_piecewise(text):
            return None
        self._check_roughly(text, literal_at, limit)
        writer, chars = IdWriter(limit, writes_json=writes_json), 0
        if beginning:
            earlier, window_end = beginning
            writer.add_beginning(earlier, window_end)
            chars = window_end.chars
        window_ends = self._write(writer, text, literal_at, chars, is_kept=len(text) <= _LONGEST_KEPT_CHARS)
        return writer.finish(), window_ends

    def count_roughly(self, text: str, literal_at: Sequence[int] = ()) -> int:
        """A lower bound on the tokens in a slice of a prompt, wherever the slice was cut out."""
        return max(len(self._encode_window(text, literal_at, False)) - _SLICE_ERROR_TOKENS, 0)

    def encode_segments(
        self,
        segments: Iterable[Segment | Markup],
        limit: TokenLimit | None = None,
        *,
        writes_json: bool = True,
    ) -> Encoded:
        fallback_count, cache, segments = self.fallback_count, self._cache, list(segments)
        writer, fragments = IdWriter(limit, writes_json=writes_json), list[Fragment]()
        for segment in segments:
            # Segments are cached under tuples. A bare string is the key of a window, in which added tokens
            # count.
            if isinstance(segment, str) and len(segment) > self._window_chars:
                writer.add(_joined(fragments))
                self._write_pure(writer, segment, limit)
                continue
            key = segment if isinstance(segment, tuple) else (segment,)
            fragments.append(cache.get(key) or _kept(cache, key, self._encode_markup(key)))
            if len(fragments) == _FRAGMENTS_AT_ONCE:
                writer.add(_joined(fragments))
        writer.add(_joined(fragments))
        if fallback_count != self.fallback_count:
            return self.encode_segments(segments, limit, writes_json=writes_json)
        return writer.finish()

    def grouped(self, segments: list[Segment | Markup]) -> list[Segment | Markup]:
        """Makes one markup of segments that will recur together, unless they have a long text."""
        is_long = any(isinstance(each, str) and len(each) > self._window_chars for each in segments)
        return segments if is_long else [tuple(segments)]

    def encode_with(self, tokenize: Callable[[str], list[int]], text: str) -> Fragment:
        """Keeps in this cache what a model maker's own tokenizer makes of a text."""
        cache, key = self._cache, (tokenize, text)
        return cache.get(key) or _kept(cache, key, array("I", tokenize(text)))

    def encode_continuation(self, text: str) -> array[int]:
        """Encodes pure text that follows earlier ids, and so gets no leading marker."""
        ids = array("I")
        for window in self._pure_windows(text):
            ids += self._encode_text(window)
        return ids

    def _encode_markup(self, markup: Markup) -> array[int]:
        ids, cache = array("I"), self._cache
        pace()
        for segment in markup:
            if isinstance(segment, tuple):
                ids.frombytes((cache.get(segment) or _kept(cache, segment, self._encode_markup(segment)))[0])
            else:
                ids.extend((segment,) if isinstance(segment, int) else self.encode_continuation(segment))
        return ids

    def _write_pure(self, writer: IdWriter, text: str, limit: TokenLimit | None) -> None:
        cache = self._cache
        self._check_roughly(text, (), limit)
        for window in self._pure_windows(text):
            if len(window) > _LONGEST_KEPT_WINDOW_CHARS or len(text) > _LONGEST_KEPT_CHARS:
                writer.add_ids(self._encode_text(window))
            else:
                writer.add(cache.get((window,)) or _kept(cache, (window,), self._encode_text(window)))

    def _write(
        self, writer: IdWriter, text: str, literal_at: Sequence[int], chars_before: int = 0, *, is_kept: bool
    ) -> list[WindowEnd]:
        """Encodes `text` by windows, cached if `is_kept`. Returns the ends of all windows but the last."""
        cache, window_ends = self._cache, []
        for start, end in self._windows(text, literal_at):
            window, opens = text[start:end], start + chars_before == 0
            literals = _offsets_within(literal_at, start, end) if literal_at else ()
            # A short last window will be longer in the next turn, so it is not worth caching.
            is_growing = end == len(text) and end - start < self._window_chars
            if is_growing or not is_kept or end - start > _LONGEST_KEPT_WINDOW_CHARS:
                writer.add_ids(self._encode_window(window, literals, opens))
            else:
                key = (window, tuple(literals), opens) if literals or opens else window
                if (fragment := cache.get(key)) is None:
                    ids = self._encode_window(window, literals, opens)
                    fragment = _kept(cache, key, ids, writer.writes_json)
                writer.add(fragment)
            window_ends.append(writer.window_end(chars_before + end))
        return window_ends[:-1]

    def _check_roughly(self, text: str, literal_at: Sequence[int], limit: TokenLimit | None) -> None:
        """Refuses a text that is far too long, before memory is spent on its ids."""
        if limit and limit.needs_rough_count(len(text)):
            token_count = 0
            for start in range(0, len(text), PART_CHARS):
                end = start + PART_CHARS
                token_count += self.count_roughly(text[start:end], _offsets_within(literal_at, start, end))
                limit.check(token_count)

    def _windows(self, text: str, literal_at: Sequence[int] = ()) -> Iterator[tuple[int, int]]:
        start = 0
        while cut := search_paced(self._cuts, text, start + self._window_chars):
            while cut and _is_among(literal_at, cut.start()):
                cut = search_paced(self._cuts, text, cut.end())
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
            if place % _PARTS_PER_PACE == 0:
                pace()
            if isinstance(part, int):
                ids.append(part)
            elif marker and (place or opens_prompt):
                ids += self._encode_text(marker.before(part, at_start=place == 0))
            else:
                ids += self._encode_text(part)
        return ids

    def _encode_text(self, text: str) -> array[int]:
        if len(text) > PART_CHARS:
            ids = array("I")
            for piece in cut_pure_text(text, self._vocabulary.cut_rule, PART_CHARS):
                ids += encode_in_parts(piece, self._vocabulary, self._encode_unbroken)
        else:
            ids = self._engine.encode(text)
        if not self._text_ids_of_controls:
            return ids
        return array("I", (new for id_ in ids for new in self._text_ids_of_controls.get(id_, (id_,))))

    def _encode_unbroken(self, text: str) -> array[int]:
        pace()
        return self._engine.encode(_within_limit(text))

    def _whole(self, text: str) -> array[int] | None:
        """Encodes in one call to the reference. None if its normalizer made a control token out of text."""
        ids = self._vocabulary.encode(_within_limit(text))
        written_count = sum(part in self._control_ids for part in self._splitter.split(text))
        return array("I", ids) if sum(id_ in self._control_ids for id_ in ids) <= written_count else None

    def _find_text_ids(self, control_strings: Iterable[str]) -> dict[int, list[int]]:
        """Finds control tokens that BPE would form even from pure text, and character ids to use instead."""
        encode, text_ids = self._vocabulary.encode_text, {}
        for text in control_strings:
            id_ = self._vocabulary.added_tokens[text].id
            if id_ in self._control_ids and id_ in encode(text):
                text_ids[id_] = [part for character in text for part in encode(character)]
                if not self._control_ids.isdisjoint(text_ids[id_]):
                    raise SetupError(
                        f"this vocabulary cannot spell its control token {text!r} as text; "
                        "--control-tokens-in-content tokens serves it without that protection"
                    )
        return text_ids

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


def _offsets_within(offsets: Sequence[int], start: int, end: int) -> Sequence[int]:
    within = offsets[bisect_left(offsets, start) : bisect_left(offsets, end)]
    return array("Q", map(start.__rsub__, within)) if start else within


def _is_among(offsets: Sequence[int], at: int) -> bool:
    place = bisect_left(offsets, at)
    return place < len(offsets) and offsets[place] == at


def _kept(cache: FragmentCache, key: object, ids: array[int], with_json: bool = True) -> Fragment:
    fragment = fragment_of(ids, with_json)
    cache.put(key, fragment)
    return fragment


def _joined(fragments: list[Fragment]) -> Fragment:
    """Concatenates the fragments, and empties the list."""
    joined = b"".join([each[0] for each in fragments]), b"".join([each[1] for each in fragments])
    fragments.clear()
    return joined
