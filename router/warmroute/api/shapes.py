"""Checking a body's fields against their declared types, with errors that name the field."""

from collections.abc import Iterable, Iterator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from warmroute.errors import RequestError
from warmroute.pacing import pace

MAX_MESSAGES = 100_000
MAX_PARTS = 50_000  # in one message: parts, and calls
MAX_TOOLS = 10_000
MAX_CHOICES = 128
MAX_PROMPTS = 2048
MAX_INTEGER = 2**63 - 1  # vLLM passes numbers to its engine as msgpack

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(gt=0, le=MAX_INTEGER)]
Natural = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
ChoiceCount = Annotated[int, Meta(gt=0, le=MAX_CHOICES)]
FEW_PARTS = Meta(max_length=MAX_PARTS)
FEW_TOOLS = Meta(max_length=MAX_TOOLS)

_Shape = TypeVar("_Shape")
_LONGEST_CAUSE = 300  # an error may quote a value, which can be megabytes long


def read(value: object, shape: type[_Shape], where: str = "") -> _Shape:
    """Converts `value` to `shape`, ignoring other fields. `where` is its path in the body, for errors."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        cause, found, path = str(error).rpartition(" - at ")
        if not found or "$" not in path:
            cause, path = str(error), ""
        path = path.partition("$")[2].rstrip("`")
        raise invalid((where + path).lstrip("."), cause[:_LONGEST_CAUSE]) from None


def read_each(values: Iterable[object], shape: type[_Shape], where: str) -> Iterator[_Shape]:
    """Like `read` for each item, lazily, so that a long list neither holds the GIL nor is in memory twice."""
    for index, value in enumerate(values):
        pace()
        try:
            item = msgspec.convert(value, shape)
        except msgspec.ValidationError:
            item = read(value, shape, f"{where}[{index}]")  # raises, with the whole path
        yield item


def invalid(where: str, cause: str) -> RequestError:
    return RequestError(f"{where}: {cause}" if where else cause, param=where or None)


def missing(*fields: str, where: str = "") -> RequestError:
    return invalid(where, f"Object missing required field {' or '.join(f'`{name}`' for name in fields)}")


def within(where: str, error: RequestError) -> RequestError:
    """Puts `where` before the error's path. Building paths only on failure keeps long histories cheap."""
    if error.param is None:
        return invalid(where, error.message)
    return invalid(f"{where}.{error.param}", error.message.removeprefix(f"{error.param}: "))


def check_message_count(count: int, where: str) -> None:
    if count == 0:
        raise invalid(where, "At least one message is needed.")
    if count > MAX_MESSAGES:
        raise invalid(where, f"There are {count} messages; the limit is {MAX_MESSAGES}.")


def field_names(*shapes: type[msgspec.Struct]) -> frozenset[str]:
    return frozenset(name for shape in shapes for name in shape.__struct_fields__)
