"""A limit that all tenants draw on, and that one of them cannot use up for the others."""

_SMALL_SHARE = 32
_RESERVE_SHARE = 8


class Allowance:
    """Past the limit there is a reserve of 1/8 of it, only for tenants that hold at most 1/32 of it."""

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[str, int] = {}

    def add(self, tenant: str, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        if held := self._held.pop(tenant, 0) + amount:
            self._held[tenant] = held

    def is_exceeded(self, tenant: str, limit: int) -> bool:
        if self.total <= limit:
            return False
        return self.total > with_reserve(limit) or self._held.get(tenant, 0) > max(1, limit // _SMALL_SHARE)


def with_reserve(limit: int) -> int:
    return limit + max(1, limit // _RESERVE_SHARE)
