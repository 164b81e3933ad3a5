"""Requests that two workers have failed on. Clients resend them, and each resend could cost two more."""

from collections.abc import Set

import msgspec
import xxhash

from warmroute.request import Prompt, Request

_REMEMBER_S = 60.0
_MAX_CONFINED = 1024


class Quarantine:
    """Keeps such a request to the workers that it failed on. A harmless one succeeds once they recover."""

    def __init__(self) -> None:
        self._confined: dict[int, tuple[float, frozenset[str]]] = {}  # oldest first

    def confine(
        self, request: Request, prompt: Prompt, workers: frozenset[str], now_s: float, tenant: str
    ) -> None:
        fingerprint = _fingerprint(request, prompt, tenant)
        self._confined.pop(fingerprint, None)
        self._confined[fingerprint] = (now_s + _REMEMBER_S, workers)
        if len(self._confined) > _MAX_CONFINED:
            del self._confined[next(iter(self._confined))]

    def workers_for(
        self, request: Request, prompt: Prompt, now_s: float, tenant: str
    ) -> frozenset[str] | None:
        while self._confined:
            oldest = next(iter(self._confined))
            if self._confined[oldest][0] > now_s:
                entry = self._confined.get(_fingerprint(request, prompt, tenant))
                return entry[1] if entry else None
            del self._confined[oldest]
        return None

    def forget_departed(self, members: Set[str]) -> None:
        """Releases requests whose workers have all left the fleet, since they could never succeed."""
        kept = self._confined.items()
        self._confined = {
            fingerprint: entry for fingerprint, entry in kept if not members.isdisjoint(entry[1])
        }


def _fingerprint(request: Request, prompt: Prompt, tenant: str) -> int:
    digest = xxhash.xxh3_64(prompt.ids.tobytes())
    asked = (request.model, request.cache_salt, request.max_tokens, request.choice_count, request.options)
    digest.update(msgspec.json.encode([tenant, asked, prompt.worker_fields]))
    return digest.intdigest()
