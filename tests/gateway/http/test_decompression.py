import gzip
import random
import zlib

import pytest

from warmroute.errors import RequestError
from warmroute.gateway.http.decompression import Decompressor, zstd

STEP_BYTES = 256 << 10
PACKERS = [
    ("gzip", gzip.compress),
    ("X-GZIP", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("zstd", zstd.compress),
]


def unpack(encoding, data, step=1 << 30):
    decompressor = Decompressor(encoding)
    pieces = [piece for at in range(0, len(data), step) for piece in decompressor.feed(data[at : at + step])]
    decompressor.finish()
    assert max(map(len, pieces)) <= STEP_BYTES
    return b"".join(pieces)


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
@pytest.mark.parametrize("step", [1, 1000, 1 << 30])
def test_frames_come_out_whole_however_they_arrive(encoding, pack, step):
    parts = [b"a" * 2 * STEP_BYTES, b"", random.Random(0).randbytes(3000), b"b" * (STEP_BYTES + 1)]
    assert unpack(encoding, b"".join(map(pack, parts)), step) == b"".join(parts)


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
def test_broken_data_is_refused(encoding, pack):
    packed = pack(b"hello " * 1000)
    for data, cause in (
        (packed[:-2], "middle"),
        (b"\xff" * 20, "content-encoding"),
        (packed * 5000, "frames"),
    ):
        with pytest.raises(RequestError, match=cause):
            unpack(encoding, data)
