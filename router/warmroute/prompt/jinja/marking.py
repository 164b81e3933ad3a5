"""Rewrites a template so that each control string that it writes carries the mark (see control.py).

Where the template compares, searches or splits text by a control string, it still sees that string unmarked.
"""

from functools import lru_cache
from typing import Any

from jinja2 import Template, nodes
from jinja2.visitor import NodeTransformer

from warmroute.prompt.control import ControlStrings
from warmroute.prompt.jinja.sandbox import Sandbox

_UNMARK, _EXPOSE = "warmroute_unmarked", "warmroute_exposed"
_TESTING_METHODS = frozenset({"startswith", "endswith", "count", "find", "rfind", "index", "rindex"})
_CUTTING_METHODS = frozenset(
    {"split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix"}
    | {"strip", "lstrip", "rstrip", "trim"}
)
# A constant that ends in the start of a control string is marked too, as in '<|' ~ role ~ '|>'. These endings
# are not, since templates use them to build tags from a client's keys: '<' ~ key ~ '>'.
_TAG_OPENERS = ("<", "</", "[", "[/")


def compile_marked(
    sandbox: Sandbox, source: str, controls: ControlStrings, marked_variables: frozenset[str]
) -> Template:
    """`marked_variables` will hold marked text when the template is rendered: bos_token, for one."""

    def unmarked(value: Any) -> Any:
        # Searching for the mark's first character is much faster than for the whole mark.
        if type(value) is str and controls.mark[0] not in value:
            return value
        if isinstance(value, list):
            return [unmarked(item) for item in value]
        return controls.unmarked(value) if isinstance(value, str) else value

    marked_needle = lru_cache(maxsize=64)(controls.marked)

    def exposed(value: Any, needle: Any) -> Any:
        """Unmarks `needle` in `value`, so that a template can split text that it has put together itself."""
        is_text = isinstance(value, str) and isinstance(needle, str)
        return value.replace(marked_needle(needle), needle) if is_text else value

    sandbox.filters.update({_UNMARK: unmarked, _EXPOSE: exposed})
    tree = _Marker(controls, marked_variables).visit(sandbox.parse(source))
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


class _Marker(NodeTransformer):
    def __init__(self, controls: ControlStrings, marked_variables: frozenset[str]) -> None:
        self._controls = controls
        self._marked_names = set(marked_variables)

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if isinstance(node.value, str):
            node.value = self._mark(node.value)
        return node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = self._mark(node.data)
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if isinstance(node.target, nodes.Name) and self._is_markup(node.node):
            self._marked_names.add(node.target.name)
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if not any(map(self._is_markup, [node.expr, *(operand.expr for operand in node.ops)])):
            return self.generic_visit(node)
        node.expr = self._without_marks(node.expr)
        for operand in node.ops:
            operand.expr = self._without_marks(operand.expr)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        method = node.node
        if not (isinstance(method, nodes.Getattr) and node.args and self._is_markup(node.args[0])):
            return self.generic_visit(node)
        if method.attr in _TESTING_METHODS:
            method.node = self._without_marks(method.node)
            node.args[0] = self._without_marks(node.args[0])
            return node
        return self._visit_cut(node) if method.attr in _CUTTING_METHODS else self.generic_visit(node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        if node.name in _CUTTING_METHODS and node.args and self._is_markup(node.args[0]):
            return self._visit_cut(node)
        if node.name == "length" and node.node and self._is_markup(node.node):
            node.node = self._without_marks(node.node)
            return node
        return self.generic_visit(node)

    def _visit_cut(self, node: nodes.Call | nodes.Filter) -> nodes.Node:
        needle = self._without_marks(node.args.pop(0))
        self.generic_visit(node)
        node.args.insert(0, needle)
        holder = node.node if isinstance(node, nodes.Call) else node
        if isinstance(holder, nodes.Getattr | nodes.Filter) and holder.node:
            holder.node = nodes.Filter(holder.node, _EXPOSE, [needle], [], None, None, lineno=node.lineno)
        return node

    def _without_marks(self, node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.Const):
            return node
        return nodes.Filter(self.visit(node), _UNMARK, [], [], None, None, lineno=node.lineno)

    def _is_markup(self, node: nodes.Node) -> bool:
        """Whether the expression holds a control string that the template or a trusted variable supplies."""
        if isinstance(node, nodes.Const):
            return isinstance(node.value, str) and self._mark(node.value) != node.value
        if isinstance(node, nodes.Name):
            return node.name in self._marked_names
        is_compound = isinstance(node, nodes.Add | nodes.Concat | nodes.List | nodes.Tuple)
        return is_compound and any(map(self._is_markup, node.iter_child_nodes()))

    def _mark(self, text: str) -> str:
        text = self._controls.marked(text)
        for start in range(max(len(text) - 64, 0), len(text) - 1):
            if text[start:] in self._controls.beginnings and not text.endswith(_TAG_OPENERS):
                return text[: start + 1] + self._controls.mark + text[start + 1 :]
        return text
