"""The key-value header of a GGUF file. The tensors after it are never read."""

import mmap
import struct
from pathlib import Path
from typing import Any

from warmroute.errors import SetupError
from warmroute.request import JsonObject

# struct's code for each of GGUF's fixed-size types.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
_PREAMBLE_BYTES = 24


def read_header(path: Path) -> JsonObject:
    truncated = SetupError(f"{path} is truncated: the file ends inside its GGUF header")
    try:
        with path.open("rb") as file:
            preamble = file.read(_PREAMBLE_BYTES)
            if not b"GGUF".startswith(preamble[:4]):
                raise SetupError(f"{path} is not a GGUF file")
            if len(preamble) < _PREAMBLE_BYTES:
                raise truncated
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(data).header()
    except (struct.error, OverflowError) as error:
        raise truncated from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} has a GGUF header that cannot be read: {error}") from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


class _Reader:
    """Reading past the end raises struct.error."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = 4
        self._order = ">" if data[4:6] == b"\0\0" else "<"  # the version is a small number

    def header(self) -> JsonObject:
        version, _tensor_count, key_count = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"version {version} is not supported")
        return {self._strings(1)[0]: self._values(self._unpack("I")[0], 1)[0] for _ in range(key_count)}

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self._order + layout, self._data, self._offset)
        self._offset += struct.calcsize(self._order + layout)
        return values

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._values(*self._unpack("IQ")) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"value type {kind} is unknown")
        return list(self._unpack(f"{count}{_SCALARS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, end, read_length = self._data, self._offset, struct.Struct(self._order + "Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if end > len(data):
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self._offset = end
        return strings
