"""Reads an upstream's reply, whose events are first rewritten as a worker would have sent them."""

import contextlib
from collections.abc import Iterable, Iterator

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import WorkerError, broken
from warmroute.fleet.engines.openai.engine import Body
from warmroute.fleet.engines.openai.errors import classify_error
from warmroute.fleet.engines.openai.reply import Normalizer, events_of
from warmroute.fleet.reply_reader import Events, OnEvents, ReplyReader
from warmroute.reply import Chunk
from warmroute.request import JsonObject

_decode_object = msgspec.json.Decoder(JsonObject).decode
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class _Format:
    decode_chunk = staticmethod(msgspec.json.Decoder(Chunk).decode)
    classify_error = staticmethod(classify_error)


class UpstreamReader(ReplyReader):
    """`on_events` gets the reply's events even if it comes whole. Without it, the reply is left in `body`."""

    def __init__(self, sent: Body, on_events: OnEvents | None) -> None:
        super().__init__(_Format(), sent.request.choice_count, on_events if "stream" in sent.fields else None)
        self.normalizer = Normalizer(sent.request, sent.tool_names)
        self._generates = sent.request.route.generates
        self._on_whole = on_events

    def on_content_type(self, content_type: str) -> None:
        """Some endpoints stream, or do not, whatever they were asked."""
        by_type = {"text/event-stream": self._on_whole, "application/json": None}
        self._on_events = by_type.get(content_type, self._on_events)

    def _read_lines(self, lines: Iterable[bytes], events: Events) -> bool:
        try:
            return super()._read_lines(self._normalized(lines), events)
        except _MISSHAPEN:
            raise broken("sent an event that is not a chunk") from None

    def _normalized(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            if not line.startswith(b"data:") or not (payload := line[5:].strip()):
                continue
            if payload == b"[DONE]" or (event := _decode_object(payload)).pop("error", None):
                yield line
            elif normal := self.normalizer.event(event):
                yield _line(normal)

    def _read_whole(self, status: int) -> RequestError | WorkerError | None:
        body = self._pending.getvalue()
        if status != 200:
            with contextlib.suppress(ValueError, RecursionError):
                return classify_error(status, msgspec.json.decode(body))
            return classify_error(status, None)
        events: Events = []
        try:
            self._read_result(body, events)
            if self._on_whole:
                self._on_whole(events)
        except _MISSHAPEN:
            return broken("sent a reply that is cut short or is not a result")
        except (RequestError, WorkerError) as error:
            return error
        return None

    def _read_result(self, body: bytes, events: Events) -> None:
        if not self._generates:
            self.normalizer.check_results(body)
            self.body = body
        elif (reply := _decode_object(body)).get("error"):  # OpenRouter sends its status before it knows
            super()._read_lines([_line({"error": reply["error"]})], events)
        elif self._on_whole:
            super()._read_lines(map(_line, events_of(self.normalizer.whole(reply))), events)
        else:
            self.body = msgspec.json.encode(self.normalizer.whole(reply))


def _line(event: JsonObject) -> bytes:
    return b"data:" + msgspec.json.encode(event)
