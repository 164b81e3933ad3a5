"""`--capture`: a trace of the router's traffic for `replay` and `plan`, with no text and no token ids.

It is JSON Lines. Each process that writes begins with a `Start`, and all append whole lines to one file.
"""

import base64
import hashlib
import logging
import os
import queue
import secrets
import threading
import time
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from warmroute.errors import SetupError
from warmroute.request import JsonObject
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.keys import root_key, shared_blocks
from warmroute.routing.lease import Lease
from warmroute.routing.misses import Cause, Miss
from warmroute.routing.target import Target

_log = logging.getLogger(__name__)

CAPTURE_FORMAT = 1
CAPTURE_OPENING = b'{"kind":"warmroute-capture"'
HASH_BYTES = 6
MAX_CAPTURE_BYTES = 512 << 20
_WAITING_REQUESTS = 512
_REMEMBERED_BLOCKS = 2_000_000
_TRAIL_OVERHEAD_BLOCKS = 40
_CLOSE_S = 5.0
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
# The key of the block hashes. It is never written, so that nobody can test a guess at a prompt against the
# file. Forked processes share it.
_SECRET = secrets.token_bytes(32)


class Start(Struct, tag_field="kind", tag="warmroute-capture"):
    format: int


class FleetLine(Struct, tag_field="kind", tag="fleet", omit_defaults=True):
    """A model's workers, written when they change. Each data-parallel rank counts as one."""

    model: str
    workers: int
    prefill_workers: int
    block_tokens: int
    cache_tokens: int  # the blocks that all cache groups share, times their size
    cpu_tier_tokens: int
    layout: CacheLayout | None = None  # left out for full attention alone. Its fields are part of the format


class RequestLine(Struct, tag_field="kind", tag="request", kw_only=True, omit_defaults=True):
    """Written when the request ends."""

    id: str
    model: str
    start_unix_s: float
    duration_s: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    finish_reason: str | None = None
    # The tokens that missed because an earlier message had changed, and that message's role.
    changed_tokens: int = 0
    changed_role: str | None = None
    block_tokens: int
    shares: tuple[str, int] | None = None  # an earlier line's id, and how many leading blocks are the same
    hashes: str = ""  # of the full blocks after those, in base64; each stands for all before it too


class _Trail(Struct, gc=False):
    """Blocks that the file has, found by the key of the first."""

    keys: Sequence[int]
    line_id: str  # of a request that has them all


class Capture:
    """`record` only queues. A thread hashes and writes, and requests are left out if it falls behind."""

    def __init__(self, path: str, max_bytes: int = MAX_CAPTURE_BYTES) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._descriptor = _open(path)
        self._waiting: queue.Queue[tuple[FleetLine, RequestLine, Sequence[int]] | None] = queue.Queue()
        self.is_stopped = False
        self._dropped = self._count = self._remembered_blocks = 0
        self._writer_id = secrets.token_hex(4)
        self._fleets: dict[str, FleetLine] = {}
        self._trails: OrderedDict[int, _Trail] = OrderedDict()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    def record(
        self,
        model: str,
        targets: Sequence[Target],
        lease: Lease,
        *,
        output_tokens: int,
        cached_tokens: int | None,
        finish_reason: str | None = None,
        miss: Miss | None = None,
        messages: Sequence[JsonObject] = (),
    ) -> None:
        """Call it when a prompt's reply has ended. The lease's times must be from `time.monotonic`."""
        if self.is_stopped:
            return
        if self._waiting.qsize() >= _WAITING_REQUESTS:
            self._dropped += 1
            # Warns at 1, 2, 4, 8 and so on, so that the log does not fill up.
            if self._dropped.bit_count() == 1:
                _log.warning("the capture cannot keep up, and has left out %d requests", self._dropped)
            return
        index, prefix = lease.target.index, lease.job.prefix
        duration_s = time.monotonic() - lease.charge.dispatched_at + lease.waited_s
        roles = [target.capabilities.role for target in targets if target.available]
        prefilling = roles.count("prefill")
        layout, size = index.layout, index.block_tokens
        tier_blocks = round(index.cpu_tier_capacity_tokens / layout.tokens_per_pool_block)
        sizes = size, index.usable_blocks * size, tier_blocks * size
        key_tokens = layout.match_unit_tokens or size  # a hit can end inside a block, at any unit
        line = RequestLine(
            id="",
            model=model,
            start_unix_s=round(time.time() - duration_s, 4),
            duration_s=round(duration_s, 4),
            prompt_tokens=prefix.token_count,
            output_tokens=output_tokens // lease.job.choice_count,
            cached_tokens=cached_tokens,
            finish_reason=finish_reason if finish_reason in ("stop", "tool_calls", "length") else None,
            block_tokens=key_tokens,
        )
        if miss and miss.diverged_at_message is not None:
            line.changed_tokens = miss.tokens[Cause.CHANGED]
            changed = messages[miss.diverged_at_message : miss.diverged_at_message + 1]
            line.changed_role = _ROLES.get(str(changed[0].get("role"))) if changed else None
        fleet = FleetLine(model, len(roles) - prefilling, prefilling, *sizes)
        if layout != CacheLayout.plain(size):
            fleet.layout = layout
        self._waiting.put((fleet, line, prefix.keys(key_tokens)))

    def close(self) -> None:
        """Waits a few seconds at most for what is queued."""
        self._waiting.put(None)
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        try:
            # The line break ends whatever a killed process left half written.
            has_room = self._write(b"\n" * bool(os.fstat(self._descriptor).st_size), Start(CAPTURE_FORMAT))
            while has_room and (waiting := self._waiting.get()):
                fleet, line, keys = waiting
                self._fill_in(line, keys)
                is_known = self._fleets.get(fleet.model) == fleet
                self._fleets[fleet.model] = fleet
                has_room = self._write(b"", line) if is_known else self._write(b"", fleet, line)
            if not has_room:
                _log.warning(
                    "the capture %s has reached %d MiB, and ends here", self._path, self._max_bytes >> 20
                )
        except OSError as error:
            _log.warning("the capture %s ends here: %s", self._path, error.strerror)
        finally:
            self.is_stopped = True
            os.close(self._descriptor)

    def _write(self, opening: bytes, *lines: Struct) -> bool:
        data = opening + msgspec.json.Encoder().encode_lines(lines)
        if os.fstat(self._descriptor).st_size + len(data) > self._max_bytes:
            return False
        while data:  # a full disk takes a part, and then says why
            data = data[os.write(self._descriptor, data) :]
        return True

    def _fill_in(self, line: RequestLine, keys: Sequence[int]) -> None:
        """Gives the line its id, a reference to the blocks that the file has, and hashes of the rest."""
        model_key = root_key(line.model, None, None)  # two models share no KV, even for equal ids
        keys = array("Q", [key ^ model_key for key in keys])
        self._count += 1
        line.id = f"{self._writer_id}-{self._count}"
        depth, trail, shared = 0, None, 0
        while depth < len(keys) and keys[depth] in self._trails:
            self._trails.move_to_end(keys[depth])
            trail = self._trails[keys[depth]]
            shared = shared_blocks(trail.keys, keys, depth)
            depth += shared
        if trail:
            line.shares = trail.line_id, depth
        if depth == len(keys):
            return
        line.hashes = base64.b64encode(b"".join(map(_secret_hash, keys[depth:]))).decode()
        if trail and shared == len(trail.keys):
            trail.keys, trail.line_id = keys[depth - shared :], line.id
        else:
            self._trails[keys[depth]] = _Trail(keys[depth:], line.id)
            self._remembered_blocks += _TRAIL_OVERHEAD_BLOCKS
        self._remembered_blocks += len(keys) - depth
        while self._remembered_blocks > _REMEMBERED_BLOCKS:
            self._remembered_blocks -= len(self._trails.popitem(last=False)[1].keys) + _TRAIL_OVERHEAD_BLOCKS


def _secret_hash(key: int) -> bytes:
    return hashlib.blake2s(key.to_bytes(8), digest_size=HASH_BYTES, key=_SECRET).digest()


def _open(path: str) -> int:
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise SetupError(f"--capture: {path} is not a plain file")
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"--capture: cannot write {path}: {error.strerror}") from None
    if not CAPTURE_OPENING.startswith(os.pread(descriptor, len(CAPTURE_OPENING), 0)):
        os.close(descriptor)
        raise SetupError(f"--capture: {path} exists and is not a capture. Name another file.")
    return descriptor
