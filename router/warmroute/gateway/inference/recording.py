"""One call in a session: it runs on the ids that were sampled before, and its own are recorded."""

from array import array

from msgspec.structs import replace

from warmroute.api.dialect import ParsedRequest
from warmroute.api.sampled import FORCED_OPTIONS, Recorder, SampledReply
from warmroute.api.traces import BreakReason
from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.backend import PreparedRequest
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.sessions.keys import HistoryHash
from warmroute.gateway.sessions.store import Session, SessionStore, Trace
from warmroute.prompt.extension import find_tail
from warmroute.prompt.messages.content import text_of_part
from warmroute.reply import Usage
from warmroute.request import Conversation, JsonObject, PromptMode, Request


def overrule(request: Request, session: Session) -> None:
    """Puts the trainer's `sampling_params` in the place of the harness's."""
    given, asked = session.overrides, request.input
    if not isinstance(asked, Conversation) or request.unstreamable or request.choice_count > 1:
        raise RequestError(
            "A session records Chat, Messages and Responses, without `n`, `echo`, `prompt_logprobs` or beams."
        )
    request.options = request.options | given.options
    for name in ("model", "max_tokens", "cache_salt", "priority"):
        if (value := getattr(given, name)) is not None:
            setattr(request, name, value)
    assert isinstance(given.input, Conversation)
    changes: JsonObject = {"template_arguments": asked.template_arguments | given.input.template_arguments}
    if given.input.reasoning_effort:
        changes |= {"reasoning_effort": given.input.reasoning_effort, "thinking": None}
    request.input = replace(asked, **changes)


def begin_turn(
    store: SessionStore, ctx: RequestContext, parsed: ParsedRequest, prepared: PreparedRequest
) -> None:
    """Extends the prompt, and arranges for the reply to be recorded. It is work for the executor."""
    if not isinstance(prepared, RenderedRequest):
        raise RequestError(
            "A session cannot record an upstream model, whose ids are not known.", param="model"
        )
    assert ctx.session is not None
    store.check_room()
    turn = _Turn(store, ctx.session, ctx.reply_id, prepared)
    turn.follow_parent(prepared)
    ctx.reply_headers["x-warmroute-trace-id"] = ctx.reply_id
    ctx.record.prompt_tokens = prepared.billed_tokens
    # The dialect's encoder keeps the request as the client made it.
    asked, new_encoder = parsed.request.options, parsed.encoder
    prepared.request = replace(prepared.request, options=asked | FORCED_OPTIONS)
    parsed.encoder = lambda context: Recorder(new_encoder(context), asked, turn.record)


class _Turn:
    def __init__(
        self, store: SessionStore, session: Session, trace_id: str, prepared: RenderedRequest
    ) -> None:
        assert prepared.conversation is not None
        self._store = store
        self._session = session
        self._trace_id = trace_id
        self._model = prepared.worker_model
        self._conversation = prepared.conversation
        self._history = HistoryHash(self._model, self._conversation)
        self._is_exact = prepared.prompts[0].mode is PromptMode.IDS
        self._new_ids = prepared.prompts[0].ids
        self._parent: Trace | None = None
        self._break_reason: BreakReason | None = None

    def follow_parent(self, prepared: RenderedRequest) -> None:
        messages = self._conversation.messages
        index = max((at for at, each in enumerate(messages) if each["role"] == "assistant"), default=None)
        self._history.add(messages[:index])
        if index is None:
            return
        keys = self._history.keys_with(messages[index])
        self._history.add(messages[index:])
        parent = next(filter(None, map(self._session.by_key.get, keys)), None)
        if not self._session.keeps_sampled_ids:
            self._break_reason = "off"
        elif parent is None or index + 1 == len(messages):
            self._break_reason = "no_match"
        elif not self._is_exact:
            self._break_reason = "media" if any(map(_has_media, messages)) else "template"
        else:
            self._break_reason = self._extend(prepared, index, parent)

    def _extend(self, prepared: RenderedRequest, reply_index: int, parent: Trace) -> BreakReason | None:
        if self._conversation.truncate_prompt_tokens is not None:
            return "context"
        usual, earlier = prepared.prompts[0], parent.all_ids()
        tail = find_tail(prepared.pool.renderer, self._conversation, reply_index, usual.ids, earlier[-1])
        if tail is None:
            return "template"
        extended = replace(usual, ids=earlier + tail, ids_json=b"")
        if not prepared.has_room(extended, 0):
            return "context"
        prepared.prompts[0], self._parent, self._new_ids = extended, parent, tail
        prepared.hash_blocks()
        return None

    def record(self, reply: SampledReply, usage: Usage) -> None:
        prompt_ids = self._new_ids if self._is_exact else array("I", reply.prompt_ids or ())
        if not (prompt_ids and len(reply.ids) == len(reply.logprobs) == usage.completion_tokens):
            raise RequestError("The worker did not give every token's id and logprob.", Fault.WORKER_FAILED)
        trace = Trace(
            trace_id=self._trace_id,
            model=self._model,
            parent=self._parent,
            break_reason=self._break_reason,
            new_prompt_ids=prompt_ids,
            sampled_ids=reply.ids,
            logprobs=reply.logprobs,
            finish_reason=reply.finish_reason,
            weight_versions=reply.weight_versions,
        )
        keys = [] if reply.is_aborted else self._history.keys_with(reply.message())
        self._store.add(self._session, trace, keys)


def _has_media(message: JsonObject) -> bool:
    return isinstance(parts := message.get("content"), list) and None in map(text_of_part, parts)
