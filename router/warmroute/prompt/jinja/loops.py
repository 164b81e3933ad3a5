"""The `loop` variable of the fast engine. Jinja2's own runs several Python calls for each item."""

from collections.abc import Iterator
from typing import Any

from jinja2.runtime import LoopContext


class ListLoop(LoopContext):
    """Over a list, which the sandbox lets no template change, all follows from `index0`."""

    _iterable: list[Any]

    def __iter__(self) -> Iterator[tuple[Any, LoopContext]]:  # type: ignore[override]
        for self.index0, item in enumerate(self._iterable):  # noqa: B020
            yield item, self

    @property
    def last(self) -> bool:
        return self.index0 + 1 == len(self._iterable)

    @property
    def previtem(self) -> Any:
        return (
            self._iterable[self.index0 - 1] if self.index0 else self._undefined("there is no previous item")
        )

    @property
    def nextitem(self) -> Any:
        return self._undefined("there is no next item") if self.last else self._iterable[self.index0 + 1]


def new_loop(iterable: Any, *arguments: Any) -> LoopContext:
    return (ListLoop if type(iterable) is list else LoopContext)(iterable, *arguments)
