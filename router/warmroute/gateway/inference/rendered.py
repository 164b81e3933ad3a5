"""A request that is ready for a worker: checked, rendered, and tied to a model and a cache."""

from collections.abc import Sequence
from functools import partial

import msgspec

from warmroute.api.truncation import fit_turns
from warmroute.errors import ContextOverflowError, RequestError
from warmroute.gateway.models.foresight import CacheScope
from warmroute.gateway.models.pool import Pool
from warmroute.prompt.incremental.state import RememberedConversation
from warmroute.prompt.messages.chat import refuse_repairs
from warmroute.request import (
    TOKEN_ID_OPTIONS,
    Conversation,
    JsonObject,
    PlainPrompts,
    Prompt,
    PromptMode,
    Request,
)
from warmroute.routing.cache.keys import TokenPrefix
from warmroute.routing.job import Job
from warmroute.tenants.access import Tenant


class RenderedRequest(msgspec.Struct, kw_only=True):
    request: Request
    prompts: list[Prompt]
    tenant: Tenant
    pool: Pool
    adapter: str | None  # as workers know it
    salt: str | None
    first_prefix: TokenPrefix | None = None

    @property
    def conversation(self) -> Conversation | None:
        return self.request.input if isinstance(self.request.input, Conversation) else None

    @property
    def messages(self) -> Sequence[JsonObject]:
        return self.request.input.messages if isinstance(self.request.input, Conversation) else ()

    @property
    def scope(self) -> CacheScope:
        return CacheScope(self.adapter, self.salt)

    @property
    def worker_model(self) -> str:
        return self.adapter or self.pool.name

    @property
    def reply_cap(self) -> tuple[int | None, bool]:
        return self.token_cap(self.prompts[0], 0)

    @property
    def billed_tokens(self) -> int:
        return sum(map(Prompt.billed_tokens, self.prompts))

    @property
    def reads_cache(self) -> bool:
        """Whether a worker uses its cache. For a prompt's logprobs, it computes all of the prompt again."""
        request = self.request
        if request.route.passes_ids:
            return request.options["sampling_params"].get("prompt_logprobs") is None
        return not (request.unstreamable or request.options.get("echo"))

    @property
    def _may_move(self) -> bool:
        route = self.request.route
        return self.reads_cache and route.generates and not route.passes_ids and len(self.prompts) == 1

    def message_starts(self, prompt: Prompt) -> list[int]:
        return self.pool.renderer.message_starts(self.conversation, prompt) if self.conversation else []

    def check_fit(self) -> None:
        """Refuses a prompt that is too long. In worker mode our count is a guess, so the worker decides."""
        context_tokens = self.pool.context_tokens
        reply_tokens = _least_reply_tokens(self.request)
        for prompt in self.prompts:
            if (
                prompt.mode is PromptMode.IDS
                and context_tokens
                and len(prompt.ids) + reply_tokens > context_tokens
            ):
                raise ContextOverflowError(len(prompt.ids), context_tokens)

    def token_cap(self, prompt: Prompt, generated_tokens: int) -> tuple[int | None, bool]:
        """The `max_tokens` for a worker, and whether it is the context that ends a long reply."""
        wanted = self.request.max_tokens
        if wanted is None:
            return None, True  # the worker knows the model's own default
        wanted -= generated_tokens
        context_tokens = self.pool.context_tokens
        if context_tokens is None or len(prompt.ids) + wanted <= context_tokens:
            return wanted, False
        return (context_tokens - len(prompt.ids) if prompt.mode is PromptMode.IDS else None), True

    def lower_cap(self, max_tokens: int) -> None:
        self.request.max_tokens = max_tokens

    def has_room(self, prompt: Prompt, generated_tokens: int) -> bool:
        cap, _ = self.token_cap(prompt, generated_tokens)
        context_tokens = self.pool.context_tokens
        return (cap is None or cap > 0) and (context_tokens is None or len(prompt.ids) < context_tokens)

    def hash_blocks(self) -> None:
        """Hashes the first prompt in the executor, so that the scheduler need not on the event loop."""
        self.first_prefix = self._prefix(self.prompts[0])

    def _prefix(self, prompt: Prompt) -> TokenPrefix:
        if prompt.is_batch:  # no worker caches these ids end to end, so the index must not take them as exact
            prompt = msgspec.structs.replace(prompt, mode=PromptMode.WORKER)
        return self.pool.prefix(prompt, self.adapter, self.salt)

    def job(
        self, prompt: Prompt, max_tokens: int | None, excluded: set[str], only: frozenset[str] | None
    ) -> Job:
        prefix = self.first_prefix if prompt is self.prompts[0] else None
        return Job(
            prefix=prefix or self._prefix(prompt),
            max_tokens=max_tokens,
            choice_count=self.request.choice_count,
            priority=self.tenant.priority_for(self.request.priority),
            tenant=self.tenant.name if self.tenant.is_declared else "",  # "": no tenant of its own
            excluded=excluded,
            allowed=self.pool.workers_with(self.adapter, only),
            may_move=self._may_move and prompt is self.prompts[0] and prompt.mode is PromptMode.IDS,
            streams=not self.request.unstreamable,
        )


def render(
    pool: Pool, adapter: str | None, request: Request, tenant: Tenant, *, counting: bool
) -> RenderedRequest:
    """Unless it is for `counting`, rendering stops early on a prompt that is far too long."""
    if pool.settings.strict:
        refuse_repairs(request.repairs)
    _check_option_ids(request.options, pool.renderer.checkpoint.vocabulary.size)
    # -1 means the context length, and the workers' may be shorter than the model's.
    if request.input.truncate_prompt_tokens == -1 and pool.context_tokens:
        request.input.truncate_prompt_tokens = pool.context_tokens - _least_reply_tokens(request)
    prompts = _prompts(pool, request, counting)
    salt = tenant.salt(request.cache_salt)
    adapter = adapter and pool.fleet.adapters.loaded_name(adapter)
    return RenderedRequest(
        request=request, prompts=prompts, tenant=tenant, pool=pool, adapter=adapter, salt=salt
    )


def _prompts(pool: Pool, request: Request, counting: bool) -> list[Prompt]:
    asked, renderer = request.input, pool.renderer
    context_tokens = None if counting else pool.context_tokens
    writes_json = not counting  # ids that are only counted go to no worker
    if request.route.scores_pairs:  # the worker builds each pair's prompt, so our ids only size the work
        assert isinstance(asked, PlainPrompts)
        return [Prompt(mode=PromptMode.WORKER, ids=renderer.render_plain(asked)[0].ids, ids_json=b"")]
    if isinstance(asked, PlainPrompts):
        return renderer.render_plain(asked, context_tokens, writes_json=writes_json)
    if isinstance(asked, RememberedConversation):  # even after a count, the next turn reuses these ids
        writes_json = not pool.fleet.takes_packed_ids
    render_chat = partial(renderer.render, context_tokens=context_tokens, writes_json=writes_json)
    if asked.drops_old_turns and context_tokens:
        request.input, prompt = fit_turns(asked, context_tokens, request.max_tokens, render_chat)
        return [prompt]
    return [render_chat(asked)]


def _least_reply_tokens(request: Request) -> int:
    return 1 if request.route.generates else 0


def _check_option_ids(options: JsonObject, vocabulary_size: int) -> None:
    for name in TOKEN_ID_OPTIONS:
        if options.get(name) and (largest := max(map(int, options[name]))) >= vocabulary_size:
            message = f"{name}: Token id {largest} is outside the vocabulary of {vocabulary_size}."
            raise RequestError(message, param=name)
