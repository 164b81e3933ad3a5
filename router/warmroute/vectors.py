"""Sets the float vectors of embeddings replies aside, so that the rest is quick to decode and to encode.

They can be tens of megabytes, and one call that read them all would hold the GIL and stall other clients.
"""

import io
import re
import secrets

import msgspec

from warmroute.pacing import pace

_OPENING = re.compile(rb'"embedding"\s*+:\s*+(\[)\s*+[-0-9]')
_MARK = secrets.token_hex(16).encode()  # random, so that no reply can hold it
_PLACEHOLDER = re.compile(rb'"%b([0-9]+)"' % _MARK)


class Vectors:
    def __init__(self) -> None:
        self._taken: list[memoryview] = []

    def take_from(self, body: bytes) -> bytes:
        """Returns the body with a string as a placeholder for each vector."""
        kept, end = [], 0
        while (found := _OPENING.search(body, end)) and (closing := body.find(b"]", found.end())) > 0:
            kept += [body[end : found.start(1)], b'"%b%d"' % (_MARK, len(self._taken))]
            end = closing + 1
            self._taken.append(memoryview(body)[found.start(1) : end])
        return b"".join([*kept, body[end:]])

    def put_into(self, text: bytes) -> bytes:
        """Raises ValueError for a vector that is not JSON, such as one with NaN."""
        whole, end = io.BytesIO(), 0
        for found in _PLACEHOLDER.finditer(text):
            pace()
            vector = self._taken[int(found[1])]
            msgspec.json.decode(vector, type=msgspec.Raw)
            whole.writelines((text[end : found.start()], vector))
            end = found.end()
        whole.write(text[end:])
        return whole.getvalue()
