"""Keeps what one turn made of each message, for the next turn, which brings the same objects again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_Made = TypeVar("_Made")

# By the kind of work and the id of a value: that value, which keeps its id from being reused, and the result.
Results = dict[tuple[Hashable, int], tuple[Any, Any]]


class Memo:
    """Neither the values nor the results may be changed afterwards."""

    def __init__(self, earlier: Results | None = None) -> None:
        self.results: Results = {}  # only those that this turn has used
        self._earlier = earlier or {}

    def get(self, kind: Hashable, value: _Value, make: Callable[[_Value], _Made]) -> _Made:
        """`make(value)`. `kind` must stand for all else that the result depends on."""
        key = kind, id(value)
        entry = self.results[key] = self._earlier.get(key) or self.results.get(key) or (value, make(value))
        made: _Made = entry[1]
        return made
