"""Encodes a very long word in parts. Whole, it takes more than linear time and some 200 bytes a character.

Each part is encoded with some extra text after it, whose tokens are dropped, so that it ends at a token
boundary. Each joint is then checked: the two tokens around it, encoded together, must give themselves. That
proves that no BPE merge crosses the joint in the whole word, since the first merge to cross it would also
have been the best one for the pair alone. If the check fails, the word is encoded whole.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator

from warmroute.prompt.model.vocabulary import TextEngine, Vocabulary

PART_CHARS = 8192
_RUN_CHARS = 2048  # a joint must lie in a run of one class of characters this long
_SPARE_CHARS = 512  # longer than any token
_BLANK_RUN = re.compile("|".join(f"{blank}{{{_RUN_CHARS},}}" for blank in " \n\t"))


def encode_in_parts(text: str, vocabulary: Vocabulary, encode: TextEngine) -> array[int]:
    classes = vocabulary.cut_rule.word_classes if vocabulary.cut_rule else ()
    ids, start = array("I"), 0
    for end in (*_part_ends(text, classes), len(text)):
        part = encode(text[start:end])
        if ids:
            # In these runs, a token's text has one character for each character of input.
            before, after = (len(vocabulary.token_text(id_)) for id_ in (ids[-1], part[0]))
            if encode(text[start - before : start + after]) != array("I", [ids[-1], part[0]]):
                return encode(text)
        start = end
        while end < len(text) and start > end - _SPARE_CHARS:
            start -= len(vocabulary.token_text(part.pop()))
        ids += part
    return ids


def _part_ends(text: str, classes: tuple[str, ...]) -> Iterator[int]:
    if not classes:
        return
    word = re.compile("|".join(f"[{members}]{{{_RUN_CHARS}}}" for members in classes))
    blank_end, is_one_word = 0, False
    for end in range(PART_CHARS, len(text), PART_CHARS):
        if end > blank_end and (blank := _BLANK_RUN.match(text, end - _RUN_CHARS)):
            # Other whitespace after the run, or a slash, can move the start or the end of its word.
            blank_end = blank.end()
            follower = text[blank_end : blank_end + 1]
            is_one_word = not follower.isspace() and follower != "/"
        if (end <= blank_end and is_one_word) or word.match(text, end - _RUN_CHARS):
            yield end
