"""Keeps a template's last output for a conversation, so that the next is encoded only from where it differs.

The template always runs on all messages, and its output is compared with the kept one. So nothing is assumed
about how it treats earlier turns: if it rewrites them, the two texts just differ sooner.
"""

import operator
from bisect import bisect_left, bisect_right
from itertools import accumulate, compress, count
from typing import NamedTuple

from warmroute.prompt.encoding.encoder import PromptEncoder
from warmroute.prompt.encoding.ids import Encoded, WindowEnd
from warmroute.prompt.encoding.token_limit import TokenLimit
from warmroute.prompt.jinja.inlined import JsonTexts, SerializedValues
from warmroute.prompt.jinja.template import ChatTemplate
from warmroute.request import JsonObject

_WINDOW_END_BYTES = 200
_SERIALIZED_VALUE_BYTES = 150


class KeptText(NamedTuple):
    pieces: list[str]  # as the template wrote them, with marks
    encoded: Encoded
    window_ends: list[WindowEnd]
    marked_ends: list[int]  # the offset of each window's end in the joined pieces, marks included
    fallback_count: int  # the encoder's count; if that has risen since, these ids may be wrong
    serialized: SerializedValues
    first_literal_at: int | None  # the offset of the first control string that came from content

    @property
    def size_bytes(self) -> int:
        ids = self.encoded.ids
        text_bytes = sum(map(str.__sizeof__, self.pieces)) + 8 * len(self.pieces)
        texts = map(operator.itemgetter(1), self.serialized.values())
        text_bytes += sum(map(str.__sizeof__, texts)) + _SERIALIZED_VALUE_BYTES * len(self.serialized)
        return (
            text_bytes
            + len(ids) * ids.itemsize
            + len(self.encoded.ids_json)
            + _WINDOW_END_BYTES * len(self.window_ends)
        )


class TextSlot:
    """Passes the previous turn's text to a format, which replaces it with the new one."""

    def __init__(self, text: KeptText | None) -> None:
        self.text = text


def render_after(
    template: ChatTemplate,
    variables: JsonObject,
    earlier: KeptText | None,
    encoder: PromptEncoder,
    limit: TokenLimit | None,
    writes_json: bool,
) -> KeptText | None:
    """Renders, and encodes only what differs from `earlier`. None if the caller must start from scratch."""
    # Its ids were kept without the JSON needed now.
    if earlier and writes_json and not earlier.encoded.ids_json:
        earlier = None
    json_texts, controls = JsonTexts(earlier.serialized if earlier else {}, {}), template.controls
    if not (pieces := template.marked_pieces(variables, json_texts)):
        return None
    fallback_count = encoder.fallback_count
    window_ends: list[WindowEnd] = []
    marked_ends: list[int] = []
    starts = [0, *accumulate(map(len, pieces))]
    if earlier and earlier.fallback_count == fallback_count:
        differing = compress(count(), map(operator.ne, pieces, earlier.pieces))
        same_chars = starts[next(differing, min(len(pieces), len(earlier.pieces)))]
        # A window's end also depends on the text just after it, so the last matching window is encoded again.
        kept_count = max(bisect_right(earlier.marked_ends, same_chars) - 1, 0)
        window_ends, marked_ends = earlier.window_ends[:kept_count], earlier.marked_ends[:kept_count]
    chars, marked_chars = (window_ends[-1].chars, marked_ends[-1]) if window_ends else (0, 0)
    first = bisect_right(starts, marked_chars) - 1
    marked = "".join(pieces[first:])[marked_chars - starts[first] :]

    literal_at = controls.literal_offsets(marked) if controls else ()
    runs = marked.split(controls.mark) if controls else [marked]
    mark_places = list(accumulate(map(len, runs[:-1])))
    text = "".join(runs)
    del marked, runs
    beginning = (earlier.encoded, window_ends[-1]) if earlier and window_ends else None
    result = encoder.encode_rest(beginning, text, literal_at, limit, writes_json=writes_json)
    if result is None or encoder.fallback_count != fallback_count:
        return None
    encoded, new_ends = result
    first_literal_at = earlier.first_literal_at if earlier else None
    if first_literal_at is None or first_literal_at >= chars:
        first_literal_at = chars + literal_at[0] if literal_at else None
    encoded.has_literals = first_literal_at is not None
    mark_chars = len(controls.mark) if controls else 0
    for window_end in new_ends:
        at = window_end.chars - chars
        marked_ends.append(marked_chars + at + mark_chars * bisect_left(mark_places, at))
    window_ends += new_ends
    return KeptText(
        pieces, encoded, window_ends, marked_ends, fallback_count, json_texts.current, first_literal_at
    )
