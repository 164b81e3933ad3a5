"""What replicas tell each other: their open requests, with the block keys of those not yet reported.

A peer's request enters our load, lineage and index as one of our own would, so three routers see what
one does, a report's interval late. Each report lists all open requests, so a lost one does no lasting harm.
"""

from array import array
from collections.abc import Sequence

from msgspec import Struct

from warmroute.routing.job import Job
from warmroute.routing.lease import Lease
from warmroute.routing.load import LoadTracker
from warmroute.routing.target import Target

PEER_FORMAT = 1
PEER_TTL_S = 3.0
_MAX_UNREPORTED = 8192


class PeerRequest(Struct, array_like=True):
    number: int
    worker: str
    rank: int | None
    prompt_tokens: int
    cached_tokens: int
    choice_count: int
    age_s: float
    first_token_age_s: float | None
    ended: bool
    ran: bool
    keys: dict[int, bytes]  # by `_keys_name`; empty after its first report
    exact: bool = True
    timed: bool = True  # the time to its first token shows the worker's speed


class PeerReport(Struct):
    format: int
    requests: list[PeerRequest]


class _ReportedPrefix:
    def __init__(self, request: PeerRequest) -> None:
        self.token_count = request.prompt_tokens
        self.exact = request.exact
        self._keys = {size: array("Q", packed) for size, packed in request.keys.items()}

    def keys(self, block_tokens: int, lookahead_tokens: int = 0) -> Sequence[int]:
        return self._keys.get(_keys_name(block_tokens, lookahead_tokens), array("Q"))


def _keys_name(block_tokens: int, lookahead_tokens: int) -> int:
    """Packs both sizes into one number, under which a report lists the keys made with them."""
    return block_tokens + (lookahead_tokens << 32)


class _Peer:
    def __init__(self) -> None:
        self.heard_at = 0.0
        self.leases: dict[int, Lease] = {}


class Peers:
    def __init__(self, load: LoadTracker) -> None:
        self._load = load
        self._peers: dict[str, _Peer] = {}
        self._exporting = False
        self._count = 0
        self._open: dict[Lease, int] = {}
        # Leases that no report has had yet, and whether they ran.
        self._unreported: dict[Lease, bool] = {}

    def note_opened(self, lease: Lease) -> None:
        self._count += 1
        self._open[lease] = self._count
        if self._exporting and len(self._unreported) < _MAX_UNREPORTED:
            self._unreported[lease] = True

    def note_closed(self, lease: Lease, *, ran: bool) -> None:
        if lease in self._unreported:
            self._unreported[lease] = ran
        else:
            del self._open[lease]

    def export(self, targets: Sequence[Target], now: float) -> PeerReport:
        self._exporting = True
        block_sizes = {(self._load.lineage.block_tokens, 0)}
        for layout in {target.index.layout for target in targets}:
            block_sizes |= {
                (size, layout.lookahead_tokens) for size in (layout.block_tokens, layout.step_tokens)
            }
        requests = [self._describe(lease, number, block_sizes, now) for lease, number in self._open.items()]
        for lease in self._unreported:
            if lease.released:
                del self._open[lease]
        self._unreported.clear()
        return PeerReport(PEER_FORMAT, requests)

    def absorb(self, peer_id: str, report: PeerReport, targets: Sequence[Target], now: float) -> None:
        if report.format != PEER_FORMAT:
            return
        peer = self._peers.setdefault(peer_id, _Peer())
        peer.heard_at = now
        listed = {request.number for request in report.requests}
        for number in [number for number in peer.leases if number not in listed]:
            self._close(peer.leases.pop(number), now, ran=True)
        by_name = {(target.worker, target.rank): target for target in targets}
        for request in report.requests:
            lease = peer.leases.get(request.number)
            if lease is None:
                target = by_name.get((request.worker, request.rank))
                if target is None:
                    continue
                lease = peer.leases[request.number] = self._open_for(request, target, now)
            if request.first_token_age_s is not None and lease.charge.first_token_at is None:
                lease.target.note_first_token(lease.charge, now - request.first_token_age_s)
            if request.ended:
                self._close(peer.leases.pop(request.number), now, ran=request.ran)

    def forget(self, peer_id: str, now: float) -> None:
        if peer := self._peers.pop(peer_id, None):
            for lease in peer.leases.values():
                self._close(lease, now, ran=True)

    def expire(self, now: float) -> None:
        for peer_id in [name for name, peer in self._peers.items() if now - peer.heard_at > PEER_TTL_S]:
            self.forget(peer_id, now)

    def _describe(
        self, lease: Lease, number: int, block_sizes: set[tuple[int, int]], now: float
    ) -> PeerRequest:
        charge, prefix = lease.charge, lease.job.prefix
        sizes = block_sizes if lease in self._unreported else ()
        return PeerRequest(
            number,
            lease.target.worker,
            lease.target.rank,
            charge.prompt_tokens,
            charge.prompt_tokens - charge.new_tokens,
            charge.choice_count,
            now - charge.dispatched_at,
            None if charge.first_token_at is None else now - charge.first_token_at,
            lease.released,
            self._unreported.get(lease, True),
            {_keys_name(*size): array("Q", prefix.keys(*size)).tobytes() for size in sizes},
            prefix.exact,
            charge.timed and charge.transfer is None,
        )

    def _open_for(self, request: PeerRequest, target: Target, now: float) -> Lease:
        job = Job(_ReportedPrefix(request), choice_count=request.choice_count)
        dispatched_at = now - request.age_s
        demand = self._load.arrive(job, dispatched_at)
        target.peer_inflight += 1
        lease = self._load.open(demand, target, request.cached_tokens, dispatched_at)
        lease.charge.timed = request.timed
        return lease

    def _close(self, lease: Lease, now: float, *, ran: bool) -> None:
        lease.target.peer_inflight -= 1
        self._load.close(lease, now, ran=ran, output_tokens=0, cached_tokens=None)
