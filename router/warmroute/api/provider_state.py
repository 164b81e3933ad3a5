"""What a hosted model needs back with its calls: Gemini's signatures, and OpenRouter's signed reasoning.

Chat has fields for these. In Messages and Responses the client keeps them as hidden reasoning.
"""

import contextlib
from typing import Any

import msgspec

from warmroute.api.encoded import decode_state, encode_state
from warmroute.request import JsonObject

PREFIX = "warmroute.provider.1."


class ProviderState(msgspec.Struct, omit_defaults=True):
    reasoning_details: list[JsonObject] = []  # of the assistant's message
    extra_content: Any = None  # of the call that follows


def encode_provider_state(fragments: list[Any], extra_content: Any) -> str:
    """`fragments` are the `reasoning_details` as they were streamed. Returns "" if nothing must come back."""
    details = _joined([each for each in fragments if isinstance(each, dict)])
    is_signed = any(detail.get("signature") or detail.get("data") for detail in details)
    if not (is_signed or extra_content):
        return ""
    return encode_state(
        PREFIX, msgspec.json.encode(ProviderState(details if is_signed else [], extra_content))
    )


def decode_provider_state(encoded: str) -> ProviderState | None:
    """Returns None if it is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(decode_state(PREFIX, encoded) or b"", type=ProviderState)
    return None


def _joined(fragments: list[JsonObject]) -> list[JsonObject]:
    """A signature covers a whole text, which a stream sends in pieces."""
    runs: list[list[JsonObject]] = []
    for fragment in fragments:
        last = runs[-1][-1] if runs else None
        is_same = last and all(last.get(name) == fragment.get(name) for name in ("type", "index"))
        if last and is_same and not (last.get("signature") or "data" in fragment):
            runs[-1].append(fragment)
        else:
            runs.append([fragment])
    details = []
    for run in runs:
        detail = {name: value for fragment in run for name, value in fragment.items() if value is not None}
        for name in detail.keys() & {"text", "summary"}:
            detail[name] = "".join(str(fragment.get(name) or "") for fragment in run)
        details.append(detail)
    return details
