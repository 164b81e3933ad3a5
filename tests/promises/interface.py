"""What a program can use of a release: its modules' names and signatures, and its commands' flags."""

import ast
import functools
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import click
import msgspec

PACKAGES = ("warmroute", "warmroute_workers")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe_names():
    """Each public name as "module:Class.member", with its parameters if it can be called."""
    names = {}
    for package in map(importlib.import_module, PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if found.name.rpartition(".")[2] == "__main__" or "._" not in found.name:
                names |= _describe_module(importlib.import_module(found.name))
    return names


def describe_flags():
    from warmroute_workers.__main__ import main

    context = click.Context(main)
    return {
        f"{name} {flag}": sorted(map(str, getattr(parameter.type, "choices", ())))
        for name in main.list_commands(context)
        for parameter in main.get_command(context, name).params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }


def why_broken(path, released_parameters):
    """Why a program that used this name as it was released would now fail. None if it would not."""
    module, _, name = path.partition(":")
    owner, _, member = name.partition(".")
    try:
        value = importlib.import_module(module)
        value = getattr(value, owner) if owner else value
        if member and not hasattr(value, member) and member in _attributes(value):
            return None
        value = getattr(value, member) if member else value
    except (ImportError, AttributeError):
        return "is gone"
    return None if released_parameters is None else why_incompatible(released_parameters, _parameters(value))


def why_incompatible(released, current):
    if current is None:
        return "cannot be called"
    old, new = ([each.split() for each in parameters] for parameters in (released, current))
    by_name = {name: (kind, need) for name, kind, need in new}
    in_order = [name for name, kind, _ in new if kind in _POSITIONAL]
    for position, (name, kind, need) in enumerate(old):
        if name not in by_name:
            return f"has lost its parameter {name}"
        if kind in _POSITIONAL and in_order[position : position + 1] != [name]:
            return f"has moved its parameter {name}"
        if (need, by_name[name][1]) == ("optional", "required"):
            return f"requires {name}"
    known = {name for name, _, _ in old}
    return next(
        (f"requires {name}" for name, _, need in new if need == "required" and name not in known), None
    )


def _describe_module(module):
    names = {f"{module.__name__}:": None}
    defined = {*_defined(ast.parse(Path(module.__file__).read_text()).body), *getattr(module, "__all__", ())}
    for name in sorted(filter(_is_public, defined)):
        value = getattr(module, name)
        names[f"{module.__name__}:{name}"] = _parameters(value)
        if inspect.isclass(value) and value.__module__ == module.__name__:
            for member in sorted(filter(_is_public, {*vars(value), *_attributes(value)})):
                names[f"{module.__name__}:{name}.{member}"] = _parameters(getattr(value, member, None))
    return names


def _defined(statements):
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))


@functools.cache
def _attributes(owner):
    """What a class declares, and what its methods set on `self`."""
    found = set()
    for each in getattr(owner, "__mro__", ()):
        if each.__module__.startswith(PACKAGES):
            found |= set(inspect.get_annotations(each))
            found |= {
                node.attr
                for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(each))))
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if getattr(node.value, "id", None) == "self"
            }
    return found


def _parameters(value):
    is_ours = inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__")
    if not is_ours or not str(getattr(value, "__module__", "")).startswith(PACKAGES):
        return None
    if inspect.isclass(value) and issubclass(value, msgspec.Struct):
        return _fields(value)
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception class with no constructor of its own
        return None
    return [
        f"{each.name} {each.kind.name} {'required' if _is_required(each) else 'optional'}"
        for each in parameters
    ]


def _fields(struct):
    """`inspect.signature` would evaluate their annotations, which Python 3.11 cannot do for arrays."""
    defaults = dict(
        zip(reversed(struct.__struct_fields__), reversed(struct.__struct_defaults__), strict=False)
    )
    return [
        f"{name} {'POSITIONAL_OR_KEYWORD' if name in struct.__match_args__ else 'KEYWORD_ONLY'} "
        + ("required" if defaults.get(name, msgspec.NODEFAULT) is msgspec.NODEFAULT else "optional")
        for name in struct.__struct_fields__
    ]


def _is_required(parameter):
    return parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR_")


def _is_public(name):
    return not name.startswith("_")
