"""Responses over a WebSocket: one at a time, on a connection that remembers its latest unstored one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from warmroute.api.dialect import Encoder, ReplyContext
from warmroute.api.errors import CONNECTION_LIMIT_EVENT, socket_error_event
from warmroute.api.openai import responses
from warmroute.api.openai import responses_history as history
from warmroute.api.openai.responses import ResponseCall
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.api.shapes import invalid, read
from warmroute.errors import Fault, RequestError
from warmroute.gateway import pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers.bodies import Body, decode
from warmroute.gateway.responses import store
from warmroute.gateway.responses.frames import ArrivalMeter, FrameQueue, FrameStream
from warmroute.gateway.responses.history import parse_after, parser_of
from warmroute.gateway.state import Gateway
from warmroute.reply import Usage

# Admits one turn of a socket, runs it and logs it, as the dispatcher does for an HTTP request.
ServeTurn = Callable[[RequestContext, Callable[[], Awaitable[bytes]]], Awaitable[object]]

_LIFETIME_S = 3600.0  # as OpenAI's, whose clients reconnect
_CLOSE_WAIT_S = 1.0
_DRAIN_CHECK_S = 5.0  # how soon an idle client hears of a drain; one that sends a request hears at once
_MAX_WAITING = 16
_SMALL_BYTES = 256 << 10  # while a bigger request waits for its turn, the socket is not read
_CONTROL_BYTES = 1024  # the most for an interruption or a closing frame
_SOCKET_FIELDS = ("type", "generate", "stream_id")


class _Event(msgspec.Struct):
    type: str
    response_id: str | None = None
    generate: bool | None = None
    stream_id: str | None = None


class _InterruptedError(Exception):
    """The client has stopped the turn before it was sent to a model."""


class _Turn:
    """One `response.create`, as far as it has come."""

    def __init__(self, ctx: RequestContext) -> None:
        self.ctx = ctx
        self.opening = b"{"  # of each event, which repeats the request's `stream_id`
        self.previous_id: str | None = None
        self.calls: list[ResponseCall] = []  # its request, parsed once for each model that is tried
        self.task: asyncio.Future[object] | None = None
        self.is_interrupted = False

    def parse(self, parse: Callable[[], ResponseCall]) -> ResponseCall:
        self.calls.append(parse())
        return self.calls[-1]

    def interrupt(self, response_id: str | None) -> None:
        """An interruption that comes too late, or names another response, changes nothing."""
        stream = self.ctx.stream
        is_named = response_id is None or (self.calls and response_id == self.calls[0].response_id)
        if is_named and not self.is_interrupted and not (stream and stream.is_stopped):
            self.is_interrupted = True
            if self.task and stream:  # otherwise the turn ends once it has a stream to say so on
                self.task.cancel()


async def serve_socket(gateway: Gateway, ctx: RequestContext, serve_turn: ServeTurn) -> web.StreamResponse:
    settings = gateway.settings.server
    socket = web.WebSocketResponse(
        timeout=_CLOSE_WAIT_S, max_msg_size=(settings.max_body_mib << 20) + 1, compress=False
    )
    if not socket.can_prepare(ctx.http):
        raise RequestError("The WebSocket handshake lacks a header, or has a version other than 13.")
    socket.headers.update(ctx.reply_headers)
    await socket.prepare(ctx.http)
    try:
        await _Connection(gateway, ctx, socket, serve_turn).serve()
    except ConnectionError:
        if ctx.http.transport:
            ctx.http.transport.abort()
    await socket.close(code=WSCloseCode.GOING_AWAY)
    return socket


class _Connection:
    def __init__(
        self, gateway: Gateway, ctx: RequestContext, socket: web.WebSocketResponse, serve_turn: ServeTurn
    ) -> None:
        self._gateway = gateway
        self._ctx = ctx
        self._socket = socket
        self._serve_turn = serve_turn
        self._out = FrameQueue(socket, gateway.settings.server.client_timeout_s)
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue(_MAX_WAITING)
        self._turn: _Turn | None = None
        self._interrupts_next_turn = False
        self._remembered: Sequence[StoredTurn] = ()
        self._remembered_bytes = 0
        self._arriving_bytes = 0  # of a frame that is not whole yet
        self._held_bytes = 0  # that frame, the waiting requests and the remembered turns
        self._is_overloaded = asyncio.Event()
        self._is_serving = True

    async def serve(self) -> None:
        """Until the client leaves, which aborts its turn, or the connection's time is up."""
        if transport := self._ctx.http.transport:
            transport.set_protocol(ArrivalMeter(self._ctx.http.protocol, self._accept_bytes))
        pings = self._out.ping_for_ever(self._gateway.settings.server.keep_alive_interval_s)
        jobs = (self._read(), self._answer(), self._out.send_for_ever(), pings, self._tell_of_overload())
        tasks = list(map(asyncio.create_task, jobs))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            self._hold(-self._held_bytes)
            self._is_serving = False
            await asyncio.gather(*tasks, return_exceptions=True)

    def _accept_bytes(self, size_bytes: int) -> bool:
        """Whether to read bytes that have arrived. Once some are dropped, all later ones must be."""
        if self._is_overloaded.is_set() or (not self._is_serving and size_bytes > _CONTROL_BYTES):
            return False
        self._arriving_bytes += size_bytes
        self._hold(size_bytes)
        body_reader = self._gateway.body_reader
        # A small request gets as far as its turn, whose refusal leaves the connection open.
        if self._arriving_bytes > _SMALL_BYTES and body_reader.memory.is_exceeded(
            self._ctx.tenant.name, body_reader.settings.max_pending_mib << 20
        ):
            self._is_overloaded.set()
        return True

    async def _tell_of_overload(self) -> None:
        await self._is_overloaded.wait()
        message = "The router holds its limit of open requests, and closes this connection."
        self._out.add(socket_error_event(RequestError(message, Fault.OVERLOADED)))
        await self._out.flush()

    async def _read(self) -> None:
        async for message in self._socket:
            if message.type is WSMsgType.ERROR:  # aiohttp has closed the socket, with the cause's code
                return
            raw: bytes = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            del message
            self._hold(-self._arriving_bytes)
            self._arriving_bytes = 0
            if interruption := _interruption(raw):
                if self._turn:
                    self._turn.interrupt(interruption.response_id)
                elif interruption.response_id is None:  # it may have come in one packet with its request
                    self._interrupts_next_turn = not self._waiting.empty()
                continue
            self._hold(len(raw))
            await self._waiting.put(raw)
            if len(raw) > _SMALL_BYTES:
                await self._waiting.join()
            del raw

    async def _answer(self) -> None:
        while not self._gateway.drain.has_begun and self._ctx.elapsed_s() < _LIFETIME_S:
            with contextlib.suppress(TimeoutError):
                await self._answer_next()
        self._out.add(CONNECTION_LIMIT_EVENT)
        await self._out.flush()

    async def _answer_next(self) -> None:
        async with asyncio.timeout(_DRAIN_CHECK_S):
            raw = await self._waiting.get()
        self._waiting.task_done()
        self._hold(-len(raw))  # its turn counts it from here on
        if self._gateway.drain.has_begun:
            return
        ctx = RequestContext(self._ctx.http, self._ctx.record.route, "")
        self._turn = turn = _Turn(ctx)
        turn.is_interrupted, self._interrupts_next_turn = self._interrupts_next_turn, False
        turn.task = asyncio.ensure_future(self._serve_turn(ctx, partial(self._create, turn, raw)))
        await turn.task
        if ctx.error and not (ctx.stream and ctx.stream.is_open):  # an open stream has told of it already
            self._out.add(turn.opening + socket_error_event(ctx.error)[1:])
            await self._out.flush()
        if ctx.error and self._is_remembered(turn.previous_id):
            self._remember(())
        self._turn = None

    async def _create(self, turn: _Turn, raw: bytes) -> bytes:
        gateway, ctx = self._gateway, turn.ctx
        gateway.body_reader.hold(ctx, len(raw))
        body = await decode(gateway, ctx, dialects.RESPONSES, raw)
        event = read(body.fields, _Event)
        if event.stream_id is not None:
            turn.opening = b'{"stream_id":%b,' % msgspec.json.encode(event.stream_id[:256])
        if event.type != "response.create":
            raise invalid("type", f"Expected `response.create`, got {event.type[:80]!r:.80}.")
        fields = {name: value for name, value in body.fields.items() if name not in _SOCKET_FIELDS}
        turn.previous_id = responses.previous_response_id(fields)
        earlier = await self._earlier(ctx, turn.previous_id)
        respond = self._warm_up if event.generate is False else self._generate
        parsed, last_bytes = await respond(turn, Body(fields | {"stream": True}, body.lookup), earlier)
        await store.store_reply(gateway, ctx, parsed)
        # A stored response is looked up again for the next turn, since it may be deleted meanwhile.
        self._remember(() if parsed.store else await gateway.executor.run_if_huge(len(raw), parsed.turns))
        return last_bytes

    async def _earlier(self, ctx: RequestContext, previous_id: str | None) -> Sequence[StoredTurn]:
        if previous_id is None:
            return ()
        if self._is_remembered(previous_id):
            self._gateway.body_reader.hold(ctx, self._remembered_bytes)  # for the parsed copy
            return self._remembered
        _, turns = await store.stored_conversation(self._gateway, ctx, previous_id)
        return turns

    async def _generate(
        self, turn: _Turn, body: Body, earlier: Sequence[StoredTurn]
    ) -> tuple[ResponseCall, bytes]:
        gateway, ctx = self._gateway, turn.ctx
        if earlier:
            new_bytes = ctx.body_bytes - history.size_bytes(earlier)
            await gateway.executor.run_if_huge(new_bytes, partial(_check_results, body, earlier))
        parser = await parser_of(gateway, ctx, body, earlier, self._remembered)
        parse = partial(turn.parse, partial(store.parse_if_storable, gateway, ctx, parser))

        def new_stream(encoder: Encoder) -> FrameStream:
            ctx.stream = stream = self._new_stream(turn, encoder)
            if turn.is_interrupted:
                raise _InterruptedError
            return stream

        try:
            with contextlib.suppress(_InterruptedError):
                return await pipeline.run(gateway, ctx, parse, new_stream)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not (turn.is_interrupted and task and ctx.stream) or task.uncancel():  # the client has left
                raise
        if ctx.stream and not ctx.stream.is_open:
            ctx.stream.open()
        parsed = [call for call in turn.calls if call.writers][-1]
        return parsed, parsed.writers[-1].interrupt()

    async def _warm_up(
        self, turn: _Turn, body: Body, earlier: Sequence[StoredTurn]
    ) -> tuple[ResponseCall, bytes]:
        """An empty response for later turns to continue. It may lack a user message, so is not rendered."""
        gateway, ctx = self._gateway, turn.ctx
        fields = await gateway.executor.run_if_huge(ctx.body_bytes, body.whole)
        fields = await store.with_whole_items(gateway, ctx, fields, self._remembered)
        parse = partial(parse_after, earlier, responses.parse_warm_up, fields)
        parsed = await gateway.executor.run(ctx.body_bytes, parse)
        model, adapter = gateway.catalog.choose(parsed.request, ctx.tenant)
        ctx.note_model(model.name, adapter)
        context = ReplyContext(
            request_id=ctx.reply_id,
            model=parsed.request.model or model.name,
            worker_model=model.name,
            created_s=int(ctx.record.started_unix_s),
            prompt_tokens=0,
        )
        ctx.stream = stream = self._new_stream(turn, parsed.encoder(context))
        stream.open()
        stream.stop()
        return parsed, stream.encoder.finish(Usage(0, 0))

    def _new_stream(self, turn: _Turn, encoder: Encoder) -> FrameStream:
        settings = self._gateway.settings.server
        return FrameStream(self._out, settings, turn.opening, turn.ctx.reply_headers, encoder)

    def _is_remembered(self, response_id: str | None) -> bool:
        return bool(self._remembered) and self._remembered[-1].response_id == response_id

    def _remember(self, turns: Sequence[StoredTurn]) -> None:
        size_bytes = history.size_bytes(turns)
        self._hold(size_bytes - self._remembered_bytes)
        self._remembered, self._remembered_bytes = turns, size_bytes

    def _hold(self, size_bytes: int) -> None:
        """Counts against `max_pending_mib`. A negative size gives back."""
        if self._is_serving:
            self._held_bytes += size_bytes
            self._gateway.body_reader.memory.add(self._ctx.tenant.name, size_bytes)


def _check_results(body: Body, earlier: Sequence[StoredTurn]) -> None:
    """Refuses a tool result without its call. The client resends no history here, so that is its mistake."""
    history.check_results(body.whole().get("input"), earlier)


def _interruption(raw: bytes) -> _Event | None:
    if len(raw) <= _CONTROL_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            event = msgspec.json.decode(raw, type=_Event)
            return event if event.type == "response.interrupt" else None
    return None
