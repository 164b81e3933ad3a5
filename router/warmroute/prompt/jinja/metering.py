"""Counts a template's loop iterations ("turns"), so that rendering can be paused, stopped or refused."""

from collections.abc import Iterator
from itertools import chain, repeat

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace

METER = "loop meter"  # a variable that no template can name
MAX_LOOP_TURNS = 10_000_000  # a hundred for each message of the longest conversation
_TURNS_PER_PACE = 32


class TooManyStepsError(RequestError):
    def __init__(self) -> None:
        super().__init__(
            f"The chat template's loops take more than {MAX_LOOP_TURNS} turns for this request; "
            "send fewer messages, calls or tools.",
            Fault.TOO_LARGE,
            param="messages",
        )


def new_meter() -> Iterator[None]:
    """An iterator that each loop turn advances. Most steps run only in C, and every 32nd calls `pace`."""
    return chain.from_iterable(_batches())


def _batches() -> Iterator[Iterator[None]]:
    for _ in range(MAX_LOOP_TURNS // _TURNS_PER_PACE):
        yield repeat(None, _TURNS_PER_PACE)
        pace()
    raise TooManyStepsError


class MeteringGenerator(CodeGenerator):
    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        node.body.insert(0, nodes.ExprStmt(nodes.Const(METER), lineno=node.lineno))
        super().visit_For(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        """Only `visit_For` makes such statements, since templates are not given Jinja2's `do` extension."""
        self.writeline(f"next(context.parent[{METER!r}])", node)
