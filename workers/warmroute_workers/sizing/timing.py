"""Times prompts and batches on an idle worker, through its completions route."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from warmroute.errors import SetupError
from warmroute_workers.sizing.fit import Decode, Prefill, Timing

_ONE_RANK = {"X-data-parallel-rank": "0"}  # or a batch would be spread over several engines
_IDS = range(100, 256)  # every vocabulary has these
_SHORTEST_TOKENS = 32
_LONGEST_TOKENS = 65_536
_REPEATS = 3
_SLOW_S = 4.0  # no longer prompt is tried after one that takes this long
_BATCHES = (1, 2, 4, 16, 64)
_DECODED_TOKENS = 40
_LEAST_STEPS = 8
_UNSTATED_CACHE_TOKENS = 32_768
_FILLING_S = 6.0  # the most that a batch's prompts may take to compute
_OPEN_REQUESTS = ("vllm:num_requests_running", "vllm:num_requests_waiting")


class WorkerTimer:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.cache_tokens: int | None = None  # as --cache-tokens counts it
        self._room_tokens = _UNSTATED_CACHE_TOKENS
        self.open_requests = 0  # of other clients, when we began
        self._session, self._url = session, url
        self._model, self._context_tokens = "", _LONGEST_TOKENS

    async def read_facts(self) -> None:
        models, metrics = await self._get("/v1/models"), await self._get("/metrics")
        try:
            model = msgspec.json.decode(models)["data"][0]
            self._model = model["id"]
            self._context_tokens = int(model.get("max_model_len") or _LONGEST_TOKENS)
            families = list(text_string_to_metric_families(metrics))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SetupError(f"{self._url} does not answer as a model server does.") from None
        samples = [sample for family in families for sample in family.samples]
        self.open_requests = int(sum(each.value for each in samples if each.name in _OPEN_REQUESTS))
        caches = [each.labels for each in samples if each.name == "vllm:cache_config_info"]
        if caches and caches[0].get("num_gpu_blocks", "").isdecimal():
            # vLLM adds up the blocks of all its ranks, and reserves one of each.
            blocks = int(caches[0]["num_gpu_blocks"]) // len(caches) - 1
            self.cache_tokens = self._room_tokens = blocks * int(caches[0]["block_size"])
            # A hybrid model's requests take blocks in several groups, so fewer tokens fit.
            if (stated := caches[0].get("kv_cache_size_tokens", "")).isdecimal():
                self._room_tokens = min(int(stated), self.cache_tokens)

    async def timings(self) -> AsyncIterator[Timing]:
        """Prompts of doubling length, then batches of short and of long contexts."""
        longest = min(self._context_tokens - _DECODED_TOKENS, _LONGEST_TOKENS)
        if longest < 4 * _SHORTEST_TOKENS:
            raise SetupError(f"A context of {self._context_tokens} tokens is too short to time.")
        await self._run(_prompt(_SHORTEST_TOKENS), 2)  # a first request may compile kernels
        prefill = Prefill(_SHORTEST_TOKENS // 2, 0.0)
        while prefill.tokens < longest and prefill.seconds < _SLOW_S:
            yield (prefill := await self._prefill(min(2 * prefill.tokens, longest)))
        room = min(0.8 * self._room_tokens, _FILLING_S * prefill.tokens / prefill.seconds)
        for batch in _BATCHES:
            most = min(int(room / batch) - 2 * _DECODED_TOKENS, prefill.tokens)
            for tokens in sorted({_SHORTEST_TOKENS, most}) if most >= _SHORTEST_TOKENS else ():
                if not (decode := await self._decode(batch, tokens)):
                    return  # the worker does not run so many at once
                yield decode

    async def _prefill(self, tokens: int) -> Prefill:
        seconds = []
        for _ in range(_REPEATS):
            prompt, sent_at = _prompt(tokens), time.perf_counter()
            seconds.append((await self._run(prompt, 1))[0][0] - sent_at)
        return Prefill(tokens, median(seconds))

    async def _decode(self, batch: int, tokens: int) -> Decode | None:
        """Only the stretch in which all of the batch decode counts."""
        prompts = [_prompt(tokens) for _ in range(batch)]
        await asyncio.gather(*(self._run(prompt, 1) for prompt in prompts))  # cached, they start together
        steps_s = []
        for _ in range(_REPEATS):
            runs = await asyncio.gather(*(self._run(prompt, _DECODED_TOKENS) for prompt in prompts))
            start, end = max(run[0][0] for run in runs), min(run[-1][0] for run in runs)
            for run in runs:
                inside = [(at, count) for at, count in run if start <= at <= end]
                if inside and (steps := inside[-1][1] - inside[0][1]) >= _LEAST_STEPS:
                    steps_s.append((inside[-1][0] - inside[0][0]) / steps)
        return Decode(batch, tokens + _DECODED_TOKENS // 2, median(steps_s)) if steps_s else None

    async def _run(self, prompt: list[int], output_tokens: int) -> list[tuple[float, int]]:
        """When each event came, with the count of tokens by then."""
        body: dict[str, Any] = {"model": self._model, "prompt": prompt, "max_tokens": output_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        arrivals = []
        async with self._session.post(
            f"{self._url}/v1/completions", json=body, headers=_ONE_RANK
        ) as response:
            await _check(response)
            async for line in response.content:
                if line.startswith(b"data: {"):
                    at, event = time.perf_counter(), msgspec.json.decode(line[6:])
                    if "error" in event:
                        raise SetupError(f"{self._url} failed on a test prompt: {event['error']}")
                    if event.get("choices") and event.get("usage"):
                        arrivals.append((at, event["usage"]["completion_tokens"]))
        if not arrivals:
            raise SetupError(f"{self._url} counts no tokens in its stream. Name a vLLM worker, not a router.")
        return arrivals

    async def _get(self, path: str) -> str:
        async with self._session.get(self._url + path) as response:
            await _check(response)
            return await response.text(errors="replace")


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 401:
        raise SetupError(f"{response.url} wants an API key. Give it with --worker-api-key.")
    if response.status != 200:
        text = (await response.content.read(300)).decode(errors="replace")
        raise SetupError(f"{response.url} answered {response.status}: {text!r}")


def _prompt(tokens: int) -> list[int]:
    return random.choices(_IDS, k=tokens)
