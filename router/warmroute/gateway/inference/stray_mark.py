"""Removes a control string that a worker's stream parser has left at the start or the end of a reply."""

import msgspec

from warmroute.fleet.reply_reader import Events


class StrayMark:
    """The same string inside a reply is the model's own text, and stays."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._begun: set[int] = set()  # the choices that have had text

    def remove_from(self, events: Events) -> Events:
        for position, (_, chunk) in enumerate(events):
            for place, choice in enumerate(chunk.choices):
                if not (choice.delta and (text := choice.delta.content)):
                    continue
                if choice.index not in self._begun:
                    self._begun.add(choice.index)
                    text = text.removeprefix(self._mark)
                if choice.finish_reason:
                    text = text.removesuffix(self._mark)
                if text != choice.delta.content:
                    event = msgspec.json.decode(events[position][0])
                    event["choices"][place]["delta"]["content"] = choice.delta.content = text
                    events[position] = msgspec.json.encode(event), chunk
        return events
