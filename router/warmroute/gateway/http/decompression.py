"""A request body's Content-Encoding, undone a step at a time so that the limits see it grow."""

import sys
import zlib
from collections.abc import Iterator
from typing import Protocol

from warmroute.errors import RequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ENCODINGS = ("gzip", "deflate", "zstd")
_STEP_BYTES = 256 << 10
_MAX_FRAMES = 4096  # each costs a decoder, however empty it is


class _Frame(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class Decompressor:
    def __init__(self, content_encoding: str) -> None:
        self._encoding = content_encoding.strip().lower().removeprefix("x-")
        if self._encoding not in _ENCODINGS:
            raise RequestError(
                f"The router cannot read the content-encoding {content_encoding[:40]!a}. "
                f"Send the body as it is, or in one of: {', '.join(_ENCODINGS)}."
            )
        self._frame: _Frame | None = None
        self._frame_count = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data:
            frame = self._frame = self._frame or self._new_frame(data[0])
            while not frame.eof:
                try:
                    piece = frame.decompress(data, _STEP_BYTES)
                except (zlib.error, zstd.ZstdError):
                    raise RequestError(
                        f"The request body is not in its content-encoding, {self._encoding}."
                    ) from None
                yield piece
                # zlib returns the input that it has not read yet, while zstd keeps it inside.
                data = getattr(frame, "unconsumed_tail", b"")
                if len(piece) < _STEP_BYTES and not frame.eof:
                    return
            data, self._frame = frame.unused_data, None

    def finish(self) -> None:
        if self._frame is not None:
            raise RequestError(f"The request body ends in the middle of its {self._encoding} data.")

    def _new_frame(self, first_byte: int) -> _Frame:
        self._frame_count += 1
        if self._frame_count > _MAX_FRAMES:
            raise RequestError(f"The request body has more than {_MAX_FRAMES} compressed frames.")
        if self._encoding == "zstd":
            return zstd.ZstdDecompressor()
        if self._encoding == "gzip":
            return zlib.decompressobj(16 + zlib.MAX_WBITS)
        has_header = first_byte & 0x0F == zlib.DEFLATED  # many clients leave it out
        return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
