"""The fast engine: the same sandbox, with its checks decided at compile time for plain dicts and strings.

The sandbox spends most of its time failing to find `role` as an attribute of a dict, and vetting calls
such as `str.split`. Every shortcut here tests the exact type first and otherwise takes the usual way, so
values, filters and errors stay Python's and Jinja2's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, optimizeconst
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace

from warmroute.prompt.jinja.sandbox import Sandbox

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FIELDS = frozenset({"index", "index0", "first", "last", "length", "previtem", "nextitem"})
_HARMLESS_METHODS = {
    **dict.fromkeys(("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}


class _InliningGenerator(CodeGenerator):
    @optimizeconst
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        usual = f"environment.getattr(it, {name!r})"
        if name in _LOOP_FIELDS and isinstance(node.node, nodes.Name) and node.node.name == "loop":
            self._branch(node.node, frame, f"it.{name}", "LoopContext", usual)
        elif name in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._branch(node.node, frame, f"it[{name!r}]", f"dict and {name!r} in it", usual)

    @optimizeconst
    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(key := node.arg.value, str):
            usual = f"environment.getitem(it, {key!r})"
            self._branch(node.node, frame, f"it[{key!r}]", f"dict and {key!r} in it", usual)
        else:
            super().visit_Getitem(node, frame)

    @optimizeconst
    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee = node.node
        if forward_caller or not isinstance(callee, nodes.Getattr) or callee.attr not in _HARMLESS_METHODS:
            super().visit_Call(node, frame, forward_caller=forward_caller)
        elif node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Call(node, frame)
        else:
            usual = f"environment.vetted_method(context, it, {callee.attr!r})"
            self._branch(callee.node, frame, f"it.{callee.attr}", _HARMLESS_METHODS[callee.attr], usual)
            self.write("(")
            for argument in node.args:
                self.visit(argument, frame)
                self.write(", ")
            self.write(")")

    def _branch(self, subject: nodes.Node, frame: Frame, shortcut: str, exact_type: str, usual: str) -> None:
        self.write(f"({shortcut} if type(it := ")
        self.visit(subject, frame)
        self.write(f") is {exact_type} else {usual})")


class InliningSandbox(Sandbox):
    code_generator_class = _InliningGenerator

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES and attribute not in obj:
            return self.undefined(None, obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str, list):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if type(callee) is not Macro:
            return super().call(context, callee, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return callee(context.eval_ctx, *args, **kwargs)

    def vetted_method(self, context: Context, obj: Any, name: str) -> Callable[..., Any]:
        return partial(self.call, context, self.getattr(obj, name))
