"""Finds added tokens in text as `tokenizers` does, but can be told to leave some occurrences as text."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from os.path import commonprefix

from warmroute.pacing import pace
from warmroute.prompt.model.vocabulary import AddedToken

# Unicode's White_Space. Python's own idea of it also has the separators U+001C to U+001F.
_WHITESPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000"
)
_WHITESPACE_RUN = re.compile(f"[{_WHITESPACE}]+")

_SEARCHED_CHARS = 1 << 18  # searched in one call, which holds the GIL
_LONGEST_MATCH_CHARS = 4096

_Part = int | tuple[int, int]  # a token's id, or the start and end of a stretch of text


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings. It is shaped as a trie, so thousands cost about as much as one."""
    ordered = sorted(set(strings) - {""})
    return re.compile(_trie(ordered) if ordered else "(?!)")


def search_paced(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    """Like `pattern.search(text, at)`, but calls `pace` on the way. The pattern's matches must be short."""
    while True:
        pace()
        end = at + _SEARCHED_CHARS
        found = pattern.search(text, at, end + _LONGEST_MATCH_CHARS)
        if end >= len(text) or (found and found.start() < end):
            return found
        at = end


def _trie(ordered: list[str]) -> str:
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    rests = [string[len(shared) :] for string in ordered if string != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if ordered[0] == shared else ''}"


class TokenSplitter:
    def __init__(self, tokens: Mapping[str, AddedToken], control_strings: Collection[str]) -> None:
        self._tokens = tokens
        self._controls = any_of(control_strings)
        self._control_strings = control_strings
        self._longest_chars = max(map(len, control_strings), default=0)
        groups = ([text for text, t in tokens.items() if t.normalized == late] for late in (False, True))
        # `tokenizers` finds tokens that are not normalized first, and the others in a second pass. Each pass
        # has a pattern for all its tokens, and one for those that are not control strings.
        self._passes = [
            (any_of(group), any_of(text for text in group if text not in control_strings))
            for group in groups
            if group
        ]
        # Most vocabularies need one pass and strip nothing, and then `re.split` does all the work.
        is_plain = len(self._passes) == 1 and not any(t.lstrip or t.rstrip for t in tokens.values())
        self._plain = re.compile(f"({self._passes[0][0].pattern})") if is_plain else None

    def split(self, text: str, literal_at: Sequence[int] = ()) -> list[int | str]:
        """Returns the ids of the added tokens, and the text between them. `literal_at` must be sorted."""
        if self._plain and not literal_at:
            pieces = self._plain.split(text)
            pieces[1::2] = [self._tokens[spelling].id for spelling in pieces[1::2]]
            return [piece for piece in pieces if piece != ""]
        parts: list[_Part] = [(0, len(text))] if text else []
        for every, ordinary in self._passes:
            earlier, parts = parts, []
            for part in earlier:
                if isinstance(part, int):
                    parts.append(part)
                elif literal_at:
                    parts += self._around(self._matches(text, part, every, ordinary, literal_at), text, *part)
                else:
                    parts += self._around(every.finditer(text, *part), text, *part)
        return [part if isinstance(part, int) else text[part[0] : part[1]] for part in parts]

    def _matches(
        self,
        text: str,
        span: tuple[int, int],
        every: re.Pattern[str],
        ordinary: re.Pattern[str],
        literal_at: Sequence[int],
    ) -> Iterator[re.Match[str]]:
        at, end = span
        while found := every.search(text, at, end):
            pace()
            is_literal = found[0] in self._control_strings and self._is_literal(text, found, literal_at)
            match = ordinary.match(text, found.start(), end) if is_literal else found
            at = match.end() if match else found.start() + 1
            if match:
                yield match

    def _is_literal(self, text: str, found: re.Match[str], literal_at: Sequence[int]) -> bool:
        """Whether the match is a literal control string, or lies inside one."""
        place = bisect_right(literal_at, found.start()) - 1
        while place >= 0 and literal_at[place] + self._longest_chars >= found.end():
            if (holder := self._controls.match(text, literal_at[place])) and holder.end() >= found.end():
                return True
            place -= 1
        return False

    def _around(self, matches: Iterable[re.Match[str]], text: str, at: int, end: int) -> list[_Part]:
        """The matches' ids and the spans between them, without the white space that a token strips."""
        parts: list[_Part] = []
        for match in matches:
            token = self._tokens[match[0]]
            start, stop = match.span()
            if token.lstrip:
                start = at + len(text[at:start].rstrip(_WHITESPACE))
            if token.rstrip and (spaces := _WHITESPACE_RUN.match(text, stop, end)):
                stop = spaces.end()
            if at < start:
                parts.append((at, start))
            parts.append(token.id)
            at = stop
        if at < end:
            parts.append((at, end))
        return parts
