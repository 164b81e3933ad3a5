"""A reply on its way to the client: a stream as it comes, or the same events folded into one body."""

from collections.abc import Callable

from warmroute.api.allowed_calls import opening_breach
from warmroute.api.dialect import Encoder, ParsedRequest, ReplyContext
from warmroute.errors import RequestError
from warmroute.fleet.reply_reader import Events
from warmroute.gateway.reply_stream import ReplyStream
from warmroute.reply import Usage

NewStream = Callable[[Encoder], ReplyStream]


class Delivery:
    """The events of every prompt and every back end pass through here, into the dialect's encoder."""

    def __init__(
        self, parsed: ParsedRequest, context: ReplyContext, stream: ReplyStream | None, new_stream: NewStream
    ) -> None:
        """`stream` is given if an earlier model failed before its first token, and is taken over."""
        self.request = parsed.request
        self.context = context
        self._new_encoder = parsed.encoder
        self._encoder = parsed.encoder(context)
        self._breach: RequestError | None = None  # if set, nothing is sent, so that a fallback can answer
        self.stream = stream
        if stream is not None:
            stream.switch_to(self._encoder)
        elif parsed.request.stream:
            self.stream = new_stream(self._encoder)
        else:
            self._encoder.start()

    def feed(self, events: Events, first_index: int) -> None:
        """`first_index` is the number that the client knows this prompt's first choice by."""
        stream, feed = self.stream, self._encoder.feed
        if stream is not None and not stream.has_tokens:
            self._breach = self._breach or opening_breach(self.request, (chunk for _, chunk in events))
            if self._breach:
                return
            stream.has_tokens = True
            if not stream.is_open:
                stream.open()
        if len(events) == 1:  # the usual case, in which a comprehension would only cost time
            data = feed(*events[0], first_index)
        else:
            data = b"".join([feed(payload, chunk, first_index) for payload, chunk in events])
        if stream is not None:
            stream.head = stream.head or data
            stream.write(data)

    def start_over(self) -> None:
        """Forgets a whole reply's events, none of which the client has seen."""
        self._encoder = self._new_encoder(self.context)
        self._encoder.start()

    def resume(self) -> None:
        self._encoder.resumed()

    def finish(self, usage: Usage) -> bytes:
        """The whole reply, or the end of the stream."""
        if self._breach:
            raise self._breach
        return self._encoder.finish(usage)
