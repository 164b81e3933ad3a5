"""Decides whether a worker may run this router's ids. The router and `warmroute doctor` share it."""

import enum
from collections.abc import Awaitable, Iterable

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.probe import Answer, ProbeError, Prober, UncheckableError, one_line
from warmroute.fleet.engines.base import Advice, Engine
from warmroute.fleet.engines.detect import engine_for
from warmroute.fleet.engines.info import WorkerInfo
from warmroute.fleet.engines.smallest import SmallestRequest
from warmroute.fleet.verify.parity import Difference, Parity
from warmroute.prompt.renderer import Renderer
from warmroute.request import Conversation, PromptMode, WorkerRoute

GREETING = Conversation(messages=[{"role": "user", "content": "Hello."}])

_TOOLS = [{"type": "function", "function": {"name": "probe", "parameters": {"type": "object"}}}]
_THINKING_MODEL_TYPES = frozenset({"gpt_oss", "kimi_k3", "kimi_linear"})
_POOLING = {
    WorkerRoute.EMBEDDINGS: "it serves embeddings only, and accepts ids",
    WorkerRoute.RERANK: "it reranks and scores only",
}
_OTHER_TOKENIZER = "Likely cause: another model, --revision or --tokenizer"
_OTHER_TEMPLATE = "Likely cause: another --chat-template, --revision or default template arguments"


class Level(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"  # the worker gets no traffic


class Finding(msgspec.Struct, frozen=True):
    level: Level
    text: str


class Verdict(msgspec.Struct, kw_only=True):
    findings: list[Finding] = []
    render_version: str | None = None  # the add-on's, or the router's if probes show that it fits
    trial: SmallestRequest | None = None  # one that the worker has answered
    takes_tools: bool | None = None  # None: not known

    @property
    def fault(self) -> str | None:
        return next((finding.text for finding in self.findings if finding.level is Level.FAULT), None)

    def add(self, level: Level, text: str) -> None:
        self.findings.append(Finding(level, text))


class _Comparison(msgspec.Struct):
    """How many checks could be made, and the first result of each bad kind."""

    count: int = 0
    other_text: str | None = None
    other_split: str | None = None
    refusal: str | None = None

    @classmethod
    async def of(cls, checks: Iterable[Awaitable[Difference | None]]) -> "_Comparison":
        result = cls()
        for check in checks:
            try:
                difference = await check
            except UncheckableError as error:
                result.refusal = result.refusal or str(error)
                continue
            result.count += 1
            if difference and difference.same_text:
                result.other_split = result.other_split or difference.description
            elif difference:
                result.other_text = result.other_text or difference.description
        return result


class Verifier:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._parity = Parity(renderer)
        self.attention_chunk_tokens = renderer.checkpoint.attention_chunk_tokens

    def engine_for(self, info: WorkerInfo) -> Engine:
        return engine_for(info, self._renderer.checkpoint)

    async def verify(
        self, prober: Prober, info: WorkerInfo, *, timeout_s: float, thorough: bool = False
    ) -> Verdict:
        """Raises ProbeError if the worker cannot be judged now. Stops at the first fault unless thorough."""
        verdict = Verdict(render_version=info.add_on.render_version if info.add_on else None)
        self._check_version(info, verdict)
        if info.add_on is None or (thorough and verdict.fault):
            await self._check_parity(prober, info, verdict, timeout_s)
        if verdict.fault and not thorough:
            return verdict
        await self._check_ids(prober, info, verdict, timeout_s)
        if verdict.trial and verdict.trial.route is WorkerRoute.CHAT:
            await self._check_parsers(prober, info, verdict, verdict.trial, timeout_s)
        verdict.findings += _set_up_findings(info, self.engine_for(info).advice)
        if info.add_on is None and not verdict.fault:
            verdict.render_version = self._renderer.render_version
        return verdict

    def _check_version(self, info: WorkerInfo, verdict: Verdict) -> None:
        ours = self._renderer.render_version
        if info.add_on is None:
            if advice := self.engine_for(info).advice.no_add_on:
                verdict.add(Level.WARNING, f"it has no warmroute add-on, so only probes verify it; {advice}")
        elif (theirs := info.add_on.render_version) == ours:
            verdict.add(Level.OK, f"its render_version is the router's, {ours}")
        else:
            cause = "other model files or rendering settings (--revision, --tokenizer, --chat-template, ...)"
            if theirs.partition("-")[0] != ours.partition("-")[0]:
                cause = "another release of warmroute"
            verdict.add(
                Level.FAULT,
                f"its render_version is {theirs} and the router's is {ours}. Likely cause: {cause}",
            )

    async def _check_parity(
        self, prober: Prober, info: WorkerInfo, verdict: Verdict, timeout_s: float
    ) -> None:
        name, parity, engine = info.model.name, self._parity, self.engine_for(info)
        vocabulary = await _Comparison.of([parity.compare_vocabulary(prober, name, engine)])
        text = await _Comparison.of([parity.compare_text(prober, name, engine)])
        if other := vocabulary.other_text or (None if vocabulary.count else text.other_text):
            verdict.add(Level.FAULT, f"its vocabulary differs: {other}. {_OTHER_TOKENIZER}")
            return
        if vocabulary.count:
            verdict.add(Level.OK, "every id means the same to it as to the router")
        else:
            verdict.add(
                Level.WARNING, f"only a sample of its vocabulary can be checked: {vocabulary.refusal}"
            )
        canaries = await _Comparison.of(
            parity.compare_canary(prober, name, *canary, timeout_s, engine) for canary in parity.canaries
        )
        if canaries.other_text:
            cause = _OTHER_TEMPLATE if vocabulary.count or text.count else _OTHER_TOKENIZER
            verdict.add(
                Level.FAULT, f"it renders conversations to other text: {canaries.other_text}. {cause}"
            )
        elif canaries.count:
            verdict.add(Level.OK, f"it renders {canaries.count} test conversations to the router's text")
        elif not vocabulary.count and not text.count:
            verdict.add(
                Level.FAULT, "it cannot be verified: it has no add-on, and will neither encode nor decode"
            )
        if canaries.refusal:
            verdict.add(Level.WARNING, f"it would not render a test conversation: {canaries.refusal}")
        if split := canaries.other_split or text.other_split or text.other_text:
            harmless = (
                "it splits some text into other tokens, which is harmless since it runs the router's ids"
            )
            verdict.add(Level.WARNING, f"{harmless}: {split}")

    async def _check_ids(self, prober: Prober, info: WorkerInfo, verdict: Verdict, timeout_s: float) -> None:
        ids = self._renderer.checkpoint.vocabulary.encode("one two three")[:3]
        version = info.add_on.render_version if info.add_on else self._renderer.render_version
        route = WorkerRoute.CHAT if self._renderer.can_chat else WorkerRoute.COMPLETIONS
        engine = self.engine_for(info)
        trial = engine.smallest_request(route, info.model.name, ids, version)
        answer = await trial.run(prober, timeout_s=timeout_s)
        if answer.status in (401, 403, 409):
            raise ProbeError(answer.describe())
        if not answer.is_refusal:
            verdict.trial = trial
            verdict.findings += self._judge_ids(engine, trial, answer)
            return
        for route, text in _POOLING.items():
            trial = msgspec.structs.replace(trial, route=route)
            if (await trial.run(prober, timeout_s=timeout_s)).status == 200:
                verdict.trial = trial
                verdict.add(Level.OK, text)
                return
        verdict.add(Level.FAULT, f"it refuses a request with ids: {answer.describe()}")

    def _judge_ids(self, engine: Engine, trial: SmallestRequest, answer: Answer) -> list[Finding]:
        reply = trial.read(answer)
        usage = reply.usage
        counted = usage is not None and usage.prompt_tokens == len(trial.ids)
        if counted and reply.prompt_ids in (trial.ids, None):
            findings = [Finding(Level.OK, "it runs the ids that the router sends")]
        elif usage is None or reply.prompt_ids == trial.ids:
            findings = [Finding(Level.FAULT, "its usage does not count the prompt tokens that it was sent")]
        elif trial.route is WorkerRoute.CHAT and self._workers_render():
            findings = [Finding(Level.OK, "it renders this model's conversations itself")]
        else:
            findings = [Finding(Level.FAULT, engine.advice.ids_ignored)]
        if usage is None or usage.prompt_tokens_details is None:
            text = f"it does not report cached tokens; {engine.advice.cached_tokens}"
            findings.append(Finding(Level.WARNING, text))
        return findings

    async def _check_parsers(
        self, prober: Prober, info: WorkerInfo, verdict: Verdict, trial: SmallestRequest, timeout_s: float
    ) -> None:
        advice = self.engine_for(info).advice
        if info.parsers:
            verdict.takes_tools = info.parsers.tool is not None
        else:
            answer = await trial.run(prober, timeout_s=timeout_s, extra={"tools": _TOOLS})
            verdict.takes_tools = not answer.is_refusal
        if not verdict.takes_tools:
            verdict.add(
                Level.WARNING,
                f"it has no tool parser, so requests with tools get a 400; {advice.tool_parser}",
            )
        if info.parsers and info.parsers.reasoning is None and self._model_thinks():
            verdict.add(
                Level.WARNING,
                f"it has no reasoning parser, so thinking leaks into answers; {advice.reasoning_parser}",
            )

    def _workers_render(self) -> bool:
        try:
            return self._renderer.render(GREETING).mode is PromptMode.WORKER
        except RequestError:
            return False

    def _model_thinks(self) -> bool:
        checkpoint = self._renderer.checkpoint
        return checkpoint.model_type in _THINKING_MODEL_TYPES or any(
            "</think>" in template or "[THINK]" in template for template in checkpoint.templates.values()
        )


def _set_up_findings(info: WorkerInfo, advice: Advice) -> list[Finding]:
    warnings = []
    if not info.model.is_named:
        warnings.append(f"it calls its model {one_line(info.model.name)!r}; make sure that is the one meant")
    if not info.cache.prefix_caching:
        warnings.append(f"its prefix cache is off; {advice.prefix_cache}")
    if not info.cache.is_reported:
        warnings.append("it does not tell its block size and cache size, so they are guessed")
    if None in info.ranks.values():
        warnings.append(
            f"it offers no KV events that the router can reach, so it is routed by history; {advice.events}"
        )
    elif any(source and source.replay_endpoint is None for source in info.ranks.values()):
        warnings.append("it has no replay_endpoint, so lost KV events cannot be fetched again")
    return [Finding(Level.WARNING, text) for text in warnings]
