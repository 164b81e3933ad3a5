"""One model behind OpenAI-compatible endpoints. Their caches are unknown, so a conversation stays on one."""

import aiohttp

from warmroute.fleet.engines.openai.engine import OpenAiEngine
from warmroute.fleet.upstream import Upstream, open_session
from warmroute.gateway.models.affinity import by_preference
from warmroute.request import JsonObject
from warmroute.settings import UpstreamSettings


class UpstreamPool:
    context_tokens = None  # only the endpoint knows, and it refuses what is too long

    def __init__(self, settings: UpstreamSettings) -> None:
        """Raises SetupError. It opens nothing before its first request."""
        self.settings = settings
        self.name = settings.served_name
        self.model_name = settings.upstream_model or self.name
        self.engine = OpenAiEngine(self.model_name, prefers_whole=settings.first_token_timeout_s is None)
        endpoints = [Upstream(url, settings.upstream_api_key) for url in settings.upstream]
        self.endpoints = {endpoint.url: endpoint for endpoint in endpoints}
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        self._session = self._session or open_session()
        return self._session

    @property
    def is_idle(self) -> bool:
        return not any(endpoint.inflight for endpoint in self.endpoints.values())

    def in_order(self, conversation_key: int) -> list[Upstream]:
        """The endpoints as this conversation prefers them, with those that have just failed last."""
        urls = by_preference(conversation_key, dict.fromkeys(self.endpoints, 1.0))
        return sorted((self.endpoints[url] for url in urls), key=lambda endpoint: endpoint.is_cooling_down)

    def forget(self) -> None:
        """Drops the waits that endpoints asked for, and what they were found to refuse."""
        self.engine.forget()
        for endpoint in self.endpoints.values():
            endpoint.forget_limits()

    def describe(self) -> JsonObject:
        endpoints = [endpoint.describe() for endpoint in self.endpoints.values()]
        return {"name": self.name, "upstream_model": self.model_name, "endpoints": endpoints}

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()
