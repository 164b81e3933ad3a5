"""`--cache-layout`: a model's cache groups as a few words, such as `3xstate,full,block=1088,unit=64`."""

import re
from collections.abc import Iterator
from typing import cast

from warmroute.errors import SetupError
from warmroute.routing.cache.groups import CacheGroup, CacheLayout, GroupKind

# The block size of a model with states depends on its size and its GPUs. These are typical ones.
_MODELS = {
    "qwen": "3xstate,full,block=1088",
    "kimi-k3": "3xstate,full,block=1536,unit=128",
    "gpt-oss": "window=128,full,block=64",
    "gemma": "5xwindow=1024,full,block=64",
    "llama4": "3xchunked=8192,full,block=64",
}
_NUMBER = "[1-9][0-9]{0,6}"
_GROUP = re.compile(rf"(?:([1-9][0-9]?)x)?(full|state|(?:window|chunked)={_NUMBER})(?:@({_NUMBER}))?")
_SIZE = re.compile(rf"(block|unit)=({_NUMBER})")
LAYOUT_HELP = (
    f"The model's cache groups: one of {', '.join(_MODELS)}, or words such as 3xstate,full,block=1088. "
    "Other words are window=TOKENS, chunked=TOKENS, unit=TOKENS and drafter."
)


def parse_layout(text: str, block_tokens: int) -> CacheLayout:
    """`block_tokens` holds unless the text has `block=`, or `@TOKENS` after a group."""
    sizes, groups, has_drafter = {"block": block_tokens, "unit": 0}, [], False
    for word in _words(text):
        if match := _SIZE.fullmatch(word):
            sizes[match[1]] = int(match[2])
        elif match := _GROUP.fullmatch(word):
            groups += [(*match[2].partition("=")[::2], match[3])] * int(match[1] or 1)
        elif word == "drafter":
            has_drafter = True
        else:
            raise SetupError(f"--cache-layout does not know {word!r}. {LAYOUT_HELP}")
    sized = tuple(
        CacheGroup(cast(GroupKind, kind), int(size or sizes["block"]), int(span or 0))
        for kind, span, size in groups or [("full", "", "")]
    )
    layout = CacheLayout(sized, sizes["unit"], int(has_drafter))
    if problem := _problem(layout):
        raise SetupError(f"--cache-layout {text}: {problem}.")
    return layout


def layout_text(layout: CacheLayout) -> str:
    """What `parse_layout` reads back, given the block size of the layout's full attention."""
    words = [
        group.kind
        + f"={group.span_tokens}" * (group.span_tokens > 0)
        + f"@{group.block_tokens}" * (group.block_tokens != layout.block_tokens)
        for group in layout.groups
    ]
    if layout.match_unit_tokens:
        words.append(f"unit={layout.match_unit_tokens}")
    if layout.lookahead_tokens or layout.drops_last_block:
        words.append("drafter")
    return ",".join(words)


def _words(text: str) -> Iterator[str]:
    for word in text.lower().replace(",", " ").split():
        yield from _MODELS.get(word, word).split(",")


def _problem(layout: CacheLayout) -> str | None:
    kinds, unit = {group.kind for group in layout.groups}, layout.match_unit_tokens
    if "full" not in kinds:
        return "it needs a full group"
    if kinds & {"state", "chunked"} and len({group.block_tokens for group in layout.groups}) > 1:
        return "with states or chunks, all blocks must have one size"
    if any(group.kind == "chunked" and group.span_tokens % group.block_tokens for group in layout.groups):
        return "a chunk must be a whole number of blocks"
    if unit and ("state" not in kinds or kinds - {"full", "state"}):
        return "a unit needs state groups, and no windows or chunks"
    if unit and (layout.block_tokens % unit or unit == layout.block_tokens):
        return f"the unit must be a smaller divisor of the block size, which is {layout.block_tokens}"
    return None
