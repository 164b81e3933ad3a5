"""How long a request that has a fallback waits for a model's workers: its `fallback_after_s`.

The wait lasts until the first token, so it covers the worker's own queue as well as the router's.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from warmroute.errors import LongWaitError
from warmroute.routing.lease import Lease

# Computing the prompt does not count as waiting, so the limit grows by this multiple of the expected prefill.
_PREFILL_FACTOR = 2
# Until the fleet's speed is learnt, the prefill is assumed to be this slow, as on a CPU.
_SLOWEST_TOKENS_PER_S = 100


class WaitLimit:
    """Has no effect except inside `running`."""

    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def running(self, limit_s: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(limit_s) as timeout:
                self._timeout = timeout
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise LongWaitError from None
        finally:
            self._timeout = None

    @property
    def left_s(self) -> float:
        end_s = self._timeout.when() if self._timeout else None
        return math.inf if end_s is None else end_s - asyncio.get_running_loop().time()

    def allow_for_prefill(self, lease: Lease) -> None:
        if not self._timeout or self._timeout.expired() or (end_s := self._timeout.when()) is None:
            return
        if lease.target.learnt_prefill_tokens_per_s is None:
            prefill_s = lease.job.prefix.token_count / _SLOWEST_TOKENS_PER_S
        else:
            prefill_s = _PREFILL_FACTOR * max(
                cost.prefill_s for cost in lease.costs if cost.target is lease.target
            )
        self._timeout.reschedule(end_s + prefill_s)

    def lift(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(None)
