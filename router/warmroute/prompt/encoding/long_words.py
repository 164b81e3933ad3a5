"""Encodes a very long word in parts. Whole, it takes more than linear time and some 200 bytes a character.

If two neighbouring tokens encode to themselves when joined, no merge crosses between them in any longer word:
the first merge to do so would also have been the best one for the pair alone. So each part is encoded with
some text to spare, ends at one of its token boundaries, and the pair at every joint is then checked.
"""

from __future__ import annotations

import re
from array import array

from warmroute.prompt.vocabulary import TextEngine, Vocabulary

PART_CHARS = 8192
_RUN_CHARS = 2048  # of one class of characters, around a joint
_SPARE_CHARS = 512  # longer than any token


def encode_in_parts(text: str, vocabulary: Vocabulary, encode: TextEngine) -> array[int]:
    classes = vocabulary.cut_rule.word_classes if vocabulary.cut_rule else ()
    run = re.compile("|".join(f"[{members}]{{{_RUN_CHARS}}}" for members in classes) or "(?!)")
    ends = [end for end in range(PART_CHARS, len(text), PART_CHARS) if run.match(text, end - _RUN_CHARS)]
    ids, start = array("I"), 0
    for end in (*ends, len(text)):
        part = encode(text[start:end])
        if ids:
            joint = array("I", [ids[-1], part[0]])
            if encode("".join(map(vocabulary.token_text, joint))) != joint:
                return encode(text)
        start = end
        while end < len(text) and start > end - _SPARE_CHARS:
            start -= len(vocabulary.token_text(part.pop()))  # these characters are spelled as themselves
        ids += part
    return ids
