"""Prompts that no template touches: a text, a list of ids, or a list of either."""

from typing import Any

from warmroute.api.options import Truncation
from warmroute.api.shapes import MAX_PROMPTS, TokenId, invalid, read
from warmroute.request import JsonObject, PlainPrompts


def read_prompts(body: JsonObject, field: str, default_side: str = "left") -> PlainPrompts:
    truncation = read(body, Truncation)
    return PlainPrompts(
        prompts=_as_list(body.get(field), field),
        add_special_tokens=truncation.add_special_tokens is not False,
        truncate_prompt_tokens=truncation.truncate_prompt_tokens,
        truncation_side=truncation.truncation_side,
        default_side=default_side,
    )


def _as_list(given: Any, field: str) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise invalid(
            field, "Expected a text, a list of token ids, or a list of either, and not an empty one."
        )
    if not isinstance(given[0], str | list):
        return [read(given, list[TokenId], field)]
    if len(given) > MAX_PROMPTS:
        raise invalid(field, f"There are {len(given)} prompts; the limit is {MAX_PROMPTS}.")
    if [] in given:
        raise invalid(f"{field}[{given.index([])}]", "The list of token ids is empty.")
    return read(given, list[str | list[TokenId]], field)
