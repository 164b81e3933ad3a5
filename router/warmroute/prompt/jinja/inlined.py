"""The fast engine: the same sandbox, with its checks decided at compile time for plain dicts and strings.

The sandbox spends most of its time failing to find `role` as an attribute of a dict, and vetting calls
such as `str.split`. Every shortcut here tests the exact type first and otherwise takes the usual way, so
values, filters and errors stay Python's and Jinja2's own.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
from jinja2 import nodes, pass_context
from jinja2.compiler import Frame, optimizeconst
from jinja2.idtracking import VAR_LOAD_RESOLVE
from jinja2.runtime import Context, Macro, Undefined
from jinja2.utils import Namespace

from warmroute.prompt.jinja.loops import ListLoop, new_loop, stop_when_done
from warmroute.prompt.jinja.metering import MeteringGenerator
from warmroute.prompt.jinja.sandbox import Sandbox, tojson

# By id(value): the value and its JSON. Holding the value keeps its id from being given to another object.
SerializedValues = dict[int, tuple[Any, str]]

JSON_TEXTS = "json texts"  # a variable that no template can name
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({dict, list, str, int, bool, type(None)})
_LOOP_FIELDS = {
    **{name: f"it.{name}" for name in ("index0", "previtem", "nextitem")},
    "index": "it.index0 + 1",
    "first": "it.index0 == 0",
    "last": "it.index0 + 1 == len(it._iterable)",
    "length": "len(it._iterable)",
}
_SAFE_METHODS = {
    **dict.fromkeys(("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}


class _Namespace(Namespace):
    """A faster `namespace()`. Jinja2's own runs a Python method for each attribute lookup."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(*args, **kwargs)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _InliningGenerator(MeteringGenerator):
    """Compiles `x.role` to code like `it["role"] if type(it := x) is dict else <Jinja2's usual way>`."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(node, frame)
        self.writeline("LoopContext, ListLoop, PlainNamespace = environment.runtime")

    def enter_frame(self, frame: Frame) -> None:
        """Skips the slow lookup of a loop's variables in the context, where they are nearly never found."""
        loads = frame.symbols.loads
        sought = {target: name for target, (action, name) in loads.items() if action == VAR_LOAD_RESOLVE}
        if self.get_context_ref() != "context":
            sought = {}
        frame.symbols.loads = {target: load for target, load in loads.items() if target not in sought}
        for target, name in sought.items():
            is_known = f"{name!r} in context.vars or {name!r} in context.parent"
            self.writeline(f"{target} = resolve({name!r}) if {is_known} else missing")
        super().enter_frame(frame)
        frame.symbols.loads = loads

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        stop_when_done(node)
        super().visit_For(node, frame)

    @optimizeconst
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        usual = f"environment.getattr(it, {name!r})"
        if name in _LOOP_FIELDS and isinstance(node.node, nodes.Name) and node.node.name == "loop":
            self._branch(node.node, frame, _LOOP_FIELDS[name], "ListLoop", usual)
        elif name in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            if not name.startswith("_"):
                is_set = f"type(it) is PlainNamespace and {name!r} in it.__dict__"
                usual = f"(it.__dict__[{name!r}] if {is_set} else {usual})"
            self._branch(node.node, frame, self._item(name), "dict", usual)

    @optimizeconst
    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and key not in _DICT_ATTRIBUTES:
            usual = f"environment.getitem(it, {key!r})"
            self._branch(node.node, frame, self._item(key), "dict", usual)
        else:
            super().visit_Getitem(node, frame)

    @optimizeconst
    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee = node.node
        if forward_caller or not isinstance(callee, nodes.Getattr) or callee.attr not in _SAFE_METHODS:
            super().visit_Call(node, frame, forward_caller=forward_caller)
        elif node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Call(node, frame)
        else:
            usual = f"environment.vetted_method(context, it, {callee.attr!r})"
            self._branch(callee.node, frame, f"it.{callee.attr}", _SAFE_METHODS[callee.attr], usual)
            self.write("(")
            for argument in node.args:
                self.visit(argument, frame)
                self.write(", ")
            self.write(")")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name == "string" and not node.args:
            self.write("isinstance(")
            self.visit(node.node, frame)
            self.write(", str)")
        else:
            super().visit_Test(node, frame)

    def _item(self, key: str) -> str:
        assert isinstance(self.environment, InliningSandbox)
        self.environment.absent[key] = self.environment.undefined(None, {}, key)
        return f"(it[{key!r}] if {key!r} in it else environment.absent[{key!r}])"

    def _branch(self, subject: nodes.Node, frame: Frame, shortcut: str, exact_type: str, usual: str) -> None:
        self.write(f"({shortcut} if type(it := ")
        self.visit(subject, frame)
        self.write(f") is {exact_type} else {usual})")


class InliningSandbox(Sandbox):
    code_generator_class = _InliningGenerator
    runtime = (new_loop, ListLoop, _Namespace)

    def __init__(self) -> None:
        super().__init__()
        self.absent: dict[str, Undefined] = {}  # a ready `Undefined` for each key that the template reads
        self.filters["tojson"] = _tojson
        self.globals["namespace"] = _Namespace

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is not Macro and callee is not _Namespace:
            return super().call(context, callee, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return callee(*args, **kwargs) if callee is _Namespace else callee(context.eval_ctx, *args, **kwargs)

    def vetted_method(self, context: Context, obj: Any, name: str) -> Callable[..., Any]:
        return partial(self.call, context, self.getattr(obj, name))


class JsonTexts(NamedTuple):
    """A cache of `tojson` results: from a conversation's previous rendering, and from this one.

    Past calls' arguments come again as the same objects, which neither we nor a template ever change.
    """

    earlier: SerializedValues
    current: SerializedValues


@pass_context
def _tojson(context: Context, value: Any, *args: Any, **options: Any) -> str:
    if args or (options and options != {"ensure_ascii": False}):
        return tojson(value, *args, **options)
    texts: JsonTexts | None = context.parent.get(JSON_TEXTS)
    if texts is None:
        return _serialized(value)
    texts.current[id(value)] = known = texts.earlier.get(id(value)) or (value, _serialized(value))
    return known[1]


def _serialized(value: Any) -> str:
    """Uses msgspec where it writes the same as Python's `json`, which is for all JSON values but floats."""
    if _is_plain(value):
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return tojson(value)


def _is_plain(value: Any) -> bool:
    level = [value]
    while level:
        if not _PLAIN_TYPES.issuperset(map(type, level)):
            return False
        level = gc.get_referents(*level)  # the items of these lists and dicts, gathered in C
    return True
