"""What a worker has said of itself, as far as it bears on scheduling."""

from typing import Literal

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    max_sequences: int | None = None  # that it runs at once; None if it does not tell
    role: Literal["both", "prefill", "decode"] | None = None  # None if it cannot hand a prompt over
    peer_pull: bool = False  # it serves its CPU tier to peers, and pulls from theirs
    kv_format: str = ""  # KV moves only between workers whose formats are equal
