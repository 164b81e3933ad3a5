"""The reference engine: Jinja2's sandbox, set up as transformers sets it up."""

import json
from itertools import repeat
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmroute.prompt.jinja.metering import METER, MeteringGenerator

to_json = json.JSONEncoder(ensure_ascii=False).encode


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = MeteringGenerator

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = tojson
        self.globals["raise_exception"] = _raise_exception
        self.globals[METER] = repeat(None)  # the default, which counts nothing


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        lineno = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=lineno)


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes neither HTML nor non-ASCII."""
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return to_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
