"""What the index predicts for a prompt, and what it keeps of a dispatch until the reply."""

from collections.abc import Sequence

from msgspec import Struct

from warmroute.routing.cache.keys import Prefix


class Hit(Struct, frozen=True, gc=False):
    """The start of a prompt that a worker need not compute, by where each part is."""

    gpu_tokens: int = 0
    cpu_tokens: int = 0
    disk_tokens: int = 0
    # Full attention has this many tokens more, which another group has no checkpoint for.
    unserved_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.gpu_tokens + self.cpu_tokens + self.disk_tokens


class Claim(Struct, eq=False):
    """One dispatch, until it is settled."""

    prefix: Prefix
    matched_blocks: int
    announced_before: int  # the count of announced blocks, once earlier requests' events are in
    hit: Hit = Hit()
    moved: bool = False  # KV comes from another worker, so the reply's count says nothing of this cache
    checkpoint_keys: Sequence[int] = ()  # where it will leave checkpoints
