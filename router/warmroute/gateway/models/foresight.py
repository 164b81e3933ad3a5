"""Foresees how a conversation's next user turn will begin, and has its worker compute that in the pause.

Many templates drop the thoughts of a tool loop once a user speaks again, and some clients do. Either changes
the prompt from the loop's start on. The scheduler decides whether, and in what pieces (routing/ahead.py).
No client waits for any of this, and a failure only ends it. A lease's primer is sent the same way.
"""

import asyncio
import os
import time
from array import array
from collections.abc import Coroutine, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError
from warmroute.fleet.engines.worker_request import WorkerRequest
from warmroute.prompt.comparing import shared_length
from warmroute.prompt.incremental.state import RememberedConversation, RenderState
from warmroute.prompt.messages.content import texts_of
from warmroute.prompt.renderer import Renderer
from warmroute.reply import WorkerUsage
from warmroute.request import Conversation, JsonObject, Prompt, PromptMode, Request, WorkerRoute
from warmroute.routing.ahead import LEAST_TOKENS, Piece
from warmroute.routing.cache.keys import TokenPrefix
from warmroute.routing.job import AHEAD_PRIORITY
from warmroute.routing.lease import Lease
from warmroute.routing.target import Target

if TYPE_CHECKING:
    from warmroute.gateway.models.pool import Pool

_THOUGHT_FIELDS = ("reasoning", "reasoning_content")
# Rendering waits this long, so as not to compete with the reply's last bytes and its KV events.
_HEAD_START_S = 0.02
# A program that answers at once leaves no pause to work in, so a turn's end must be followed by this silence.
_QUIET_S = 0.1
_COMPARED_MESSAGES = 4
_MOST_RENDERING = 16  # each keeps a whole request in memory until the thread has got to it
# The chat route needs a message, but the worker runs the ids that come with it.
_STUB_FIELDS: JsonObject = {"messages": [{"role": "user", "content": "."}]}


class CacheScope(NamedTuple):
    """Whose cache a prefix is in."""

    adapter: str | None
    salt: str | None


class Answered(NamedTuple):
    """A conversation that a worker has just replied to."""

    conversation: Conversation
    prompt: Prompt
    reply: JsonObject | None  # as a message; None if it calls a tool
    reply_tokens: int
    target: Target
    tenant: str
    scope: CacheScope


class Foresight:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._thread = ThreadPoolExecutor(1, "foresight")  # of its own, so that no request queues behind it
        self._tasks: set[asyncio.Task[None]] = set()
        self._rendering_count = 0
        self._quiet: dict[int, Answered] = {}  # by id, the turns that wait for `_QUIET_S` to pass
        self._known_ending = array("I")

    def note_reply(self, turn: Answered) -> None:
        pool, messages, ahead = self._pool, turn.conversation.messages, self._pool.scheduler.ahead
        if turn.reply is None and not turn.target.index.layout.is_hybrid:
            return
        if self._rendering_count >= _MOST_RENDERING or not _is_foreseeable(turn, pool.renderer):
            return
        loop_start = _loop_start(messages)
        loop_steps = sum(map(_is_reply, messages[loop_start:]))
        # A tenant's one-off questions say nothing of its long conversations, so each kind has its own credit.
        has_returned = any(map(_is_reply, islice(messages, loop_start)))
        client = turn.tenant, has_returned, loop_steps > 0, turn.conversation.thinking
        if turn.reply is None:
            is_wanted = ahead.wants_checkpoint(client, turn.target, loop_steps)
        else:
            is_wanted = (loop_steps > 0 or turn.reply_tokens >= LEAST_TOKENS) and ahead.wants_forecast(client)
        if is_wanted:
            self._rendering_count += 1
            if turn.reply is not None:  # a tool loop's checkpoint is needed however soon the loop goes on
                self._quiet[id(turn)] = turn
            self._spawn(self._foresee(client, turn))

    def note_request(self, tenant: str, messages: Sequence[JsonObject]) -> None:
        """A conversation that has gone on already needs no forecast."""
        for key, turn in list(self._quiet.items()):
            if turn.tenant == tenant and _continues(messages, turn.conversation.messages):
                del self._quiet[key]

    def send_pieces(self) -> None:
        for piece in self._pool.scheduler.next_pieces(time.monotonic()):
            self._spawn(self._send_piece(piece))

    async def send_primer(self, lease: Lease, prompt: Prompt, route: WorkerRoute, scope: CacheScope) -> None:
        """The lease's client would wait for these tokens anyway, so they go at its priority."""
        assert lease.primer is not None
        start = _head(prompt, lease.primer.prefix.token_count)
        route = WorkerRoute.COMPLETIONS if route.passes_ids else route
        usage = await self._compute(start, lease.target, route, scope, lease.job.priority)
        cached_tokens = usage.cached_tokens if usage else None
        self._pool.scheduler.ahead.end_primer(
            lease, time.monotonic(), ran=bool(usage), cached_tokens=cached_tokens
        )

    def close(self) -> None:
        self._pool.scheduler.prefill_ahead = False
        self._thread.shutdown(wait=False, cancel_futures=True)
        for task in self._tasks:
            task.cancel()

    async def _foresee(self, client: Hashable, turn: Answered) -> None:
        try:
            await asyncio.sleep(_HEAD_START_S if turn.reply is None else _QUIET_S)
            if turn.reply is not None and not self._quiet.pop(id(turn), None):
                self._pool.scheduler.ahead.refund(client)
                return
            rewrite = await asyncio.wrap_future(self._thread.submit(self._rewrite, turn))
        finally:
            self._rendering_count -= 1
        if rewrite is None:
            return
        (prompt, prefix, parting_tokens), ahead = rewrite, self._pool.scheduler.ahead
        owner, now = (prompt, turn.scope), time.monotonic()
        if turn.reply is None:
            ahead.keep_checkpoint(client, prefix, parting_tokens, turn.target, owner, now)
        else:
            ahead.foresee(client, prefix, turn.target, owner, now)
        self.send_pieces()

    def _rewrite(self, turn: Answered) -> tuple[Prompt, TokenPrefix, int] | None:
        """The next user turn's start, and where it parts from the prompt. None if there is nothing to do."""
        pool, sent = self._pool, turn.prompt.ids
        try:
            prompt = next_turn_start(
                pool.renderer,
                turn.conversation,
                turn.reply,
                self._known_ending,
                writes_json=bool(turn.prompt.ids_json),
            )
        except RequestError:
            return None
        ids = prompt.ids
        parting_tokens = shared_length(ids, sent)
        if turn.reply is None:
            is_kept = len(sent) - parting_tokens < LEAST_TOKENS
        else:
            is_kept = parting_tokens == len(sent) <= len(ids) - turn.reply_tokens
        if is_kept or (pool.context_tokens and len(ids) >= pool.context_tokens):
            return None
        return prompt, pool.prefix(prompt, *turn.scope), parting_tokens

    async def _send_piece(self, piece: Piece) -> None:
        usage, (prompt, scope) = None, piece.owner
        try:
            start = _head(prompt, piece.prefix.token_count)
            usage = await self._compute(start, piece.target, WorkerRoute.CHAT, scope, AHEAD_PRIORITY)
        finally:
            cached_tokens = usage.cached_tokens if usage else None
            self._pool.scheduler.ahead.end_piece(
                piece, time.monotonic(), ran=bool(usage), cached_tokens=cached_tokens
            )
            self.send_pieces()

    async def _compute(
        self, prompt: Prompt, target: Target, route: WorkerRoute, scope: CacheScope, priority: int
    ) -> WorkerUsage | None:
        """Asks for one token after the prompt. A failure gives None, and leaves the worker's health alone."""
        pool = self._pool
        if (worker := pool.fleet.workers.get(target.worker)) is None or worker.is_paused:
            return None
        fields = _STUB_FIELDS if route is WorkerRoute.CHAT else {}
        outgoing = WorkerRequest(
            request=Request(route=route, model=None, input=Conversation(messages=[])),
            prompt=replace(prompt, worker_fields=fields),
            model_name=worker.model_name,
            request_id=f"{os.urandom(12).hex()}-ahead",
            render_version=pool.renderer.render_version,
            adapter=scope.adapter,
            max_tokens=1,
            salt=scope.salt,
            rank=target.rank,
            priority=priority,
            whole_reply=True,
        )
        call = worker.engine.write(outgoing)
        try:
            usage = await pool.exchange(worker, 1, None).run(call.path, call.headers, call.body)
        except (RequestError, WorkerError):
            return None
        return usage if usage.prompt_tokens == len(prompt.ids) else None

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work, context=Context())  # it is no part of the request that led to it
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def next_turn_start(
    renderer: Renderer,
    conversation: Conversation,
    reply: JsonObject | None,
    known_ending: "array[int]",
    *,
    writes_json: bool = False,
) -> Prompt:
    """The ids that the prompt will start with once a user speaks, whatever they say. Raises RequestError.

    A template rewrites the history only if a user message follows, so this renders one, and cuts the ids
    where its text starts. A second one with another text shows that place. What is cut off is left in
    `known_ending`, which spares the second rendering for as long as prompts end that way.
    """
    messages = conversation.messages
    history, loop_start = [*messages, *filter(None, [reply])], _loop_start(messages)
    # The client will treat these thoughts as it did those of earlier turns, or else as it did in this loop.
    shown = list(filter(_is_reply, messages[:loop_start])) or list(filter(_is_reply, messages))
    if shown and not any(message.get(field) for message in shown for field in _THOUGHT_FIELDS):
        history[loop_start:] = map(_without_thoughts, history[loop_start:])
    # Each rendering goes on from the one before, and none of them enters the conversation cache.
    states: list[RenderState] = []
    if isinstance(conversation, RememberedConversation) and conversation.memory:
        states.append(conversation.memory)
    fields = {name: getattr(conversation, name) for name in Conversation.__struct_fields__}
    base = RememberedConversation(**fields, memory=None, settled_count=len(history), keep=states.append)

    def prompt_with(text: str) -> Prompt:
        asked = [*history, {"role": "user", "content": text}]
        turn = replace(base, messages=asked, memory=states[-1] if states else None)
        return renderer.render(turn, writes_json=writes_json)

    prompt = prompt_with("a")
    ids = prompt.ids
    if not known_ending or ids[-len(known_ending) :] != known_ending:
        known_ending[:] = ids[shared_length(ids, prompt_with("1").ids) :]
    return _head(prompt, len(ids) - len(known_ending))


def _head(prompt: Prompt, token_count: int) -> Prompt:
    """Its first tokens. Their JSON is cut from the prompt's, if the rest is less work to write."""
    ids, rest, ids_json = prompt.ids[:token_count], prompt.ids[token_count:], b""
    if prompt.ids_json and len(rest) < len(ids):
        # With its brackets, the rest is as long as with the comma before it and the prompt's closing bracket.
        rest_bytes = len(msgspec.json.encode(rest.tolist())) if rest else 1
        ids_json = prompt.ids_json[:-rest_bytes] + b"]"
    return Prompt(mode=PromptMode.IDS, ids=ids, ids_json=ids_json)


def _continues(messages: Sequence[JsonObject], earlier: list[JsonObject]) -> bool:
    """Goes by the texts of the last few messages, since clients move cache markers and drop thoughts."""
    return len(messages) > len(earlier) and all(
        texts_of(messages[at]) == texts_of(earlier[at])
        for at in range(len(earlier))[-_COMPARED_MESSAGES:]
        if earlier[at].get("role") != "system"  # some clients change it with each request
    )


def _is_foreseeable(turn: Answered, renderer: Renderer) -> bool:
    """A client's template may be slow, and a model's own code holds a lock that requests need."""
    conversation = turn.conversation
    return (
        turn.prompt.mode is PromptMode.IDS
        and turn.reply_tokens > 1  # one token is a probe or a warm-up, which no user answers
        and conversation.add_generation_prompt
        and not conversation.continue_final_message
        and conversation.truncate_prompt_tokens is None
        and conversation.chat_template is None
        and not renderer.runs_model_code
    )


def _loop_start(messages: list[JsonObject]) -> int:
    """The position after the last user message."""
    return next((at for at in range(len(messages), 0, -1) if messages[at - 1].get("role") == "user"), 0)


def _is_reply(message: JsonObject) -> bool:
    return message.get("role") == "assistant"


def _without_thoughts(message: JsonObject) -> JsonObject:
    return {name: value for name, value in message.items() if name not in _THOUGHT_FIELDS}
