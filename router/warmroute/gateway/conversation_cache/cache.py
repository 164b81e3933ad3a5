"""One process's conversation cache, and the spot checks that it must keep passing."""

import logging
from functools import partial

from warmroute.gateway.conversation_cache.dialects import Dialect
from warmroute.gateway.conversation_cache.lookup import CacheLookup
from warmroute.gateway.conversation_cache.table import Table

_log = logging.getLogger(__name__)
_SPOT_CHECK_INTERVAL = 256
_SMALLEST_BODY_BYTES = 8 << 10  # below this, caching costs more than it saves
_LARGEST_BODY_BYTES = 16 << 20
# An entry is at least this many times its body: it has the body, its messages, the template's text and the
# ids.
_BYTES_PER_BODY_BYTE = 4


class ConversationCache:
    def __init__(self, budget_bytes: int) -> None:
        self.hit_count = 0
        self.failed_check_count = 0
        self._table = Table(budget_bytes)
        self._hits_until_check = 0

    @property
    def used_bytes(self) -> int:
        return self._table.used_bytes

    def find(self, tenant: str, dialect: Dialect, raw: bytes) -> CacheLookup | None:
        """None for a body that is not worth keeping, which is then decoded and parsed as usual."""
        table = self._table
        largest_bytes = min(table.largest_bytes // _BYTES_PER_BODY_BYTE, _LARGEST_BODY_BYTES)
        if not _SMALLEST_BODY_BYTES <= len(raw) <= largest_bytes or not (
            found := dialect.opening.search(raw)
        ):
            return None
        scope = tenant, id(dialect)
        entry = table.find(scope, raw, found.end())
        if entry:
            self.hit_count += 1
            self._hits_until_check -= 1
        report = self._report if entry and self._hits_until_check < 0 else None
        return CacheLookup(dialect, raw, found.end(), entry, partial(table.put, scope), report)

    def _report(self, is_same: bool) -> None:
        """Takes the result of a spot check, and turns the cache off if it failed.

        Once a check is due, every hit is checked until one of them reports.
        """
        self._hits_until_check = _SPOT_CHECK_INTERVAL - 1
        if not is_same:
            self.failed_check_count += 1
            self._table = Table(0)
            _log.error(
                "The conversation cache changed a request; all are read and rendered whole from now on."
            )
