"""The fast engine's loops. Jinja2's own `loop` variable runs several Python calls for each item."""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes
from jinja2.runtime import LoopContext


class ListLoop(LoopContext):
    """`loop` for a list. The sandbox lets no template change a list, so `index0` is all the state needed."""

    _iterable: list[Any]

    def __init__(self, iterable: list[Any], undefined: Any, recurse: Any = None, depth0: int = 0) -> None:
        self._iterable, self._undefined, self._recurse, self.depth0 = iterable, undefined, recurse, depth0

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


def stop_when_done(loop: nodes.For) -> None:
    """Adds a `break` to a loop that sets a flag and then does nothing for its other items, as Gemma 4's do.

    This is safe: once an iteration does nothing because of the flag, nothing can change the flag again.
    """
    if loop.recursive or loop.else_ or loop.test or not (loop.body and isinstance(loop.target, nodes.Name)):
        return
    *settings, branch = loop.body
    changing_names = {"loop", loop.target.name}
    for setting in settings:  # a variable set in a loop lasts for one iteration
        is_local = isinstance(setting, nodes.Assign) and isinstance(setting.target, nodes.Name)
        if not is_local or setting.find(nodes.Call):
            return
        changing_names.update(name.name for name in setting.find_all(nodes.Name) if name.ctx == "store")
    match branch:
        case nodes.If(test=idle, body=[]):
            pass
        case nodes.If(test=busy, elif_=[], else_=[]):
            while isinstance(busy, nodes.And):
                busy = busy.left
            idle = nodes.Not(busy, lineno=loop.lineno)
        case _:
            return
    flag = idle
    while isinstance(flag, nodes.Not):
        flag = flag.node
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in changing_names:
            loop.body.insert(0, nodes.If(idle, [nodes.Break(lineno=loop.lineno)], [], [], lineno=loop.lineno))


def new_loop(iterable: Any, *arguments: Any) -> LoopContext:
    return (ListLoop if type(iterable) is list else LoopContext)(iterable, *arguments)
