"""Streams chat and completions. Most events go out as the worker's own bytes, without being parsed again."""

from msgspec.json import encode

from warmroute.api.dialect import ReplyContext
from warmroute.api.openai.chunks import ChunkRewriter
from warmroute.api.wire import DONE, KEEP_ALIVE, closing_fields, decode_reply, failed_ending, frame
from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import Request


class Relay:
    def __init__(self, request: Request, include_usage: bool, context: ReplyContext) -> None:
        self._include_usage = include_usage
        self._context = context
        self._rewriter = ChunkRewriter(request, context)
        self._is_verbatim = False  # whether this worker's events already have the right id and indexes
        self._has_chat_logprobs = request.options.get("logprobs") is True
        self._rename: tuple[bytes, bytes] | None = None

    def start(self) -> bytes:
        return b""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        if not self._is_verbatim:
            return self._rewritten(payload, chunk, first_index)
        for choice in chunk.choices:
            delta = choice.delta
            if choice.finish_reason or (delta and (delta.role or delta.tool_calls)):
                return self._rewritten(payload, chunk, first_index)
        if self._rename:
            theirs, ours = self._rename
            renamed = payload.replace(theirs, ours, 1)
            if renamed == payload:  # the worker spaces its JSON differently
                return self._rewritten(payload, chunk, first_index)
            payload = renamed
        return b"data: " + payload + b"\n\n"

    def resumed(self) -> None:
        self._rewriter.resumed()
        self._is_verbatim = False

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def finish(self, usage: Usage) -> bytes:
        events = b"".join(map(frame, self._rewriter.held(usage)))
        if self._include_usage:
            events += frame({**self._rewriter.head, "choices": [], **closing_fields(usage)})
        return events + DONE

    def fail(self, error: RequestError) -> bytes:
        return failed_ending(error)

    def _rewritten(self, payload: bytes, chunk: Chunk, first_index: int) -> bytes:
        event = decode_reply(payload)
        if not self._rewriter.head:
            self._is_verbatim = self._context.prompt_count == 1 and not self._has_chat_logprobs
            theirs, ours = event.get("model"), self._context.model
            if theirs != ours:
                self._rename = b'"model":' + encode(theirs), b'"model":' + encode(ours)
        rewritten = self._rewriter.rewrite(event, chunk, first_index)
        return b"" if rewritten is None else frame(rewritten)
