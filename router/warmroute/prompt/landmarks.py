"""Finds where each of a client's messages starts in a prompt's ids, whatever the format."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Container
from itertools import compress, count

from warmroute.prompt.content import text_of_part, without_billing_header
from warmroute.prompt.encoder import PromptEncoder
from warmroute.request import JsonObject

_SAMPLE_CHARS = 48
_HEADER_TOKENS = 12


def message_starts(
    messages: list[JsonObject], ids: array[int], control_ids: Container[int], encoder: PromptEncoder
) -> list[int]:
    """Looks for each message's first words. One that the prompt does not show starts where the next does."""
    raw = ids.tobytes()
    controls = [0, *compress(count(), map(control_ids.__contains__, ids)), len(ids)]
    starts: list[int | None] = []
    cursor = 0
    for message in messages:
        places = (_find(raw, encoder.encode_continuation(text), cursor) for text in _samples(message))
        found = next((place for place in places if place is not None), None)
        if found is None:
            starts.append(None)
            continue
        after = bisect_left(controls, found, lo=1)
        opener = controls[after - 1]
        starts.append(opener if opener >= max(cursor, found - _HEADER_TOKENS) else found)
        cursor = found + 1
    following = len(ids)
    filled = [following := following if start is None else start for start in reversed(starts)]
    return [0, *reversed(filled[:-1])]


def _samples(message: JsonObject) -> list[str]:
    content = message.get("content")
    texts = [message.get("reasoning_content") or message.get("reasoning")]
    texts += map(text_of_part, [content] if isinstance(content, str) else content or ())
    texts += (call["function"]["name"] for call in message.get("tool_calls") or ())
    samples = (without_billing_header(text)[:_SAMPLE_CHARS].strip() for text in texts if text)
    return [sample for sample in samples if sample][:3]


def _find(raw: bytes, sample: list[int], start: int) -> int | None:
    # The tokens at either end may have merged with their neighbours.
    skipped = 1 if len(sample) > 3 else 0
    needle = array("I", sample[1:-1] if skipped else sample)
    at = raw.find(needle.tobytes(), (start + skipped) * needle.itemsize)
    while at > 0 and at % needle.itemsize:
        at = raw.find(needle.tobytes(), at + 1)
    return at // needle.itemsize - skipped if at >= 0 else None
