"""Sets the float vectors of embeddings replies aside, so that the rest is quick to decode and to encode.

They can be tens of megabytes, and one call that read them all would hold the GIL and stall other clients.
"""

import io
import re
import secrets

from warmroute.pacing import pace

_OPENING = re.compile(rb'"embedding"\s*+:\s*+(\[)\s*+[-0-9]')
_MARK = secrets.token_hex(16).encode()  # random, so that no reply can hold it
_PLACEHOLDER = re.compile(rb'"%b([0-9]+)"' % _MARK)


class Vectors:
    def __init__(self) -> None:
        self._taken: list[memoryview] = []

    def take_from(self, body: bytes) -> bytes:
        """Returns the body with a string as a placeholder for each vector.

        Raises ValueError for NaN or Infinity. Any other fault in the numbers makes a client's parser fail,
        but Python's accepts these two.
        """
        kept, end = [], 0
        while (found := _OPENING.search(body, end)) and (closing := body.find(b"]", found.end())) > 0:
            kept += [body[end : found.start(1)], b'"%b%d"' % (_MARK, len(self._taken))]
            end = closing + 1
            if body.find(b"N", found.end(), end) >= 0 or body.find(b"I", found.end(), end) >= 0:
                raise ValueError("a vector holds something that is not a number")
            self._taken.append(memoryview(body)[found.start(1) : end])
        return b"".join([*kept, body[end:]])

    def put_into(self, text: bytes) -> bytes:
        whole, end = io.BytesIO(), 0
        for found in _PLACEHOLDER.finditer(text):
            pace()
            whole.writelines((text[end : found.start()], self._taken[int(found[1])]))
            end = found.end()
        whole.write(text[end:])
        return whole.getvalue()
