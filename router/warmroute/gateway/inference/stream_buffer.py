"""The events of one prompt on their way to the delivery, from as many servers as it takes."""

from collections.abc import Collection

from warmroute.fleet.reply_reader import Events
from warmroute.gateway.inference.continuation import Received
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.swallowed import has_content


class StreamBuffer:
    """Holds back what the client need not see yet, since a reply that it has not seen can start over."""

    def __init__(self, delivery: Delivery, position: int, tool_names: Collection[str]) -> None:
        request = delivery.request
        self.tool_names = tool_names
        self._delivery = delivery
        self._first_index = position * request.choice_count
        self._has_one_choice = request.choice_count == 1
        # Several prompts share one encoder, which cannot start over for just one of them.
        self._holds_all = not request.stream and delivery.context.prompt_count > 1
        self.received = Received()
        self._is_streamed = request.stream
        self._held: Events = []
        self._passes_ids = request.route.passes_ids  # every event of such a reply has content
        self._is_flowing = False  # whether any event has been passed on

    def add(self, events: Events) -> None:
        # The finish reason waits for the usage, which proves that the right prompt ran.
        ends_reply = self._has_one_choice and events[-1][1].choices[0].finish_reason
        if self._is_flowing and not ends_reply and not self._held:
            return self._pass_on(events)
        ready, last = (events[:-1], events[-1:]) if ends_reply else (events, [])
        if self._holds_all or not (
            self._is_flowing
            or any(self._passes_ids or has_content(chunk, self.tool_names) for _, chunk in ready)
        ):
            self._held += events
        else:
            ready, self._held = self._held + ready, last
            self._pass_on(ready)
        return None

    @property
    def unseen(self) -> Events | None:
        """The whole reply so far, if none of it has been passed on."""
        return None if self._is_flowing else self._held

    @property
    def has_reached_client(self) -> bool:
        return self._is_flowing and self._is_streamed

    @property
    def finish_reason(self) -> str | None:
        return self._held[-1][1].choices[0].finish_reason if self._held else None

    def flush(self) -> None:
        self._pass_on(self._held)

    def rewind(self) -> Received | None:
        """After a failure: returns what the client has, or None if the reply can start over."""
        self._held = []
        if self._is_flowing and not self._is_streamed:
            self._delivery.start_over()
            self.received, self._is_flowing = Received(), False
        return self.received if self._is_flowing else None

    def resume(self) -> None:
        self.received.expect_same_channel()
        self._delivery.resume()

    def _pass_on(self, events: Events) -> None:
        if events:
            self._is_flowing = True
            self.received.add(events)
            self._delivery.feed(events, self._first_index)
