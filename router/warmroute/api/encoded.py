"""State that the client keeps and sends back, so that any replica can restore it. It is not encrypted."""

import base64
import contextlib
import re
import secrets
import zlib

_REASONING_PREFIX = "warmroute.1."
_CALL_PREFIX = "call_wr1_"
_NONCE_BYTES = 8
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]+")


def encode_reasoning(text: str) -> str:
    """The value of a thinking block's `signature`, or of a reasoning item's `encrypted_content`."""
    return encode_state(_REASONING_PREFIX, text.encode())


def encode_state(prefix: str, data: bytes) -> str:
    return prefix + base64.b64encode(_checksum(data) + data).decode()


def decode_state(prefix: str, encoded: str) -> bytes | None:
    """Returns None if the checksum is wrong, or the prefix is another."""
    try:
        data = base64.b64decode(encoded[len(prefix) :]) if encoded.startswith(prefix) else b""
    except ValueError:
        return None
    return data[4:] if data[:4] == _checksum(data[4:]) else None


def restore_reasoning(encoded: str | None, visible: str, repairs: list[str]) -> str:
    """The reasoning that `encode_reasoning` stored, or else the text that the client could see."""
    if not encoded:
        return visible
    if not encoded.startswith(_REASONING_PREFIX):
        if not visible:
            repairs.append("skipped_foreign_reasoning")
        return visible
    if (data := decode_state(_REASONING_PREFIX, encoded)) is not None:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode() or visible
    repairs.append("broken_signature")
    return visible


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def outward_call_id(call_id: str) -> str:
    """The id to show a client. Clients refuse ids like Kimi's `functions.read:0`, so we encode those.

    The model needs its own id back in the next turn. The random part keeps repeated ids distinct.
    """
    if _PORTABLE_ID.fullmatch(call_id):
        return call_id
    return _CALL_PREFIX + secrets.token_hex(_NONCE_BYTES) + call_id.encode().hex()


def inward_call_id(call_id: str) -> str:
    """Reverses `outward_call_id`."""
    if not call_id.startswith(_CALL_PREFIX):
        return call_id
    try:
        return bytes.fromhex(call_id[len(_CALL_PREFIX) :])[_NONCE_BYTES:].decode() or call_id
    except ValueError:
        return call_id


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
