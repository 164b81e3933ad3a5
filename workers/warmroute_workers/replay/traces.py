"""Reads Mooncake and WEKA traces."""

import codecs
import gzip
import lzma
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from warmroute.errors import SetupError
from warmroute_workers.replay.workload import Conversation, Piece, Streams, Turn

_MOONCAKE_BLOCK_TOKENS = 512
# WEKA traces have no common clock, so conversations start at random, this far apart on average.
_WEKA_START_GAP_S = 120.0

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(gt=0)]
_Time = Annotated[float, Meta(ge=0)]
_Run = tuple[int, _Positive]  # the first of some consecutive block ids, and their number


class _MooncakeRequest(Struct):
    timestamp: _Time
    input_length: _Positive
    output_length: _Count
    hash_ids: list[int]


class _WekaEntry(Struct):
    """A request, or a subagent with requests of its own."""

    t: _Time = 0.0
    prompt_tokens: _Positive | None = field(default=None, name="in")
    out: _Count | None = None
    hash_runs: list[_Run] | None = None
    hash_ids: list[int] | None = None
    think_time: float | None = None
    api_time: float | None = None
    requests: "list[_WekaEntry] | None" = None

    def __post_init__(self) -> None:
        has_blocks = self.hash_runs is not None or self.hash_ids is not None
        if self.requests is None and not (self.prompt_tokens and self.out is not None and has_blocks):
            raise ValueError("A request needs `in`, `out` and either `hash_ids` or `hash_runs`")


class _WekaConversation(Struct):
    requests: list[_WekaEntry]
    block_size: _Positive = 64
    hash_id_scope: str = "local"
    tool_tokens: _Count = 0
    system_tokens: _Count = 0


def read_trace(path: Path, seed: int = 0) -> list[Conversation]:
    """A JSON Lines file, plain, .gz or .xz; or a folder of WEKA's .json files."""
    streams, random = Streams(), Random(seed)
    conversations: list[Conversation] = []
    is_weka, start_s = None, 0.0
    for place, document in _documents(path):
        try:
            if is_weka is None:
                is_weka = "requests" in msgspec.json.decode(document, type=dict[str, msgspec.Raw])
            if is_weka:
                record = msgspec.json.decode(document, type=_WekaConversation)
                conversations.append(Conversation(start_s, _weka_turns(record, streams)))
                start_s += random.expovariate(1 / _WEKA_START_GAP_S)
            else:
                conversations.append(_mooncake(msgspec.json.decode(document, type=_MooncakeRequest), streams))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{place}: {error}") from None
    conversations = sorted((each for each in conversations if each.turns), key=lambda each: each.start_s)
    if not conversations:
        raise SetupError(f"{path} holds no requests.")
    return [Conversation(each.start_s - conversations[0].start_s, each.turns) for each in conversations]


def _documents(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        if path.is_dir() or (path.suffix == ".json" and _is_one_document(path)):
            for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
                yield str(file), file.read_bytes().removeprefix(codecs.BOM_UTF8)
            return
        opener = lzma.open if path.suffix == ".xz" else gzip.open if path.suffix == ".gz" else open
        with opener(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if document := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield f"{path}, line {number}", document
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _is_one_document(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().removeprefix(codecs.BOM_UTF8).strip() == b"{"


def _mooncake(request: _MooncakeRequest, streams: Streams) -> Conversation:
    pieces = _pieces(_runs(request.hash_ids), _MOONCAKE_BLOCK_TOKENS, request.input_length, 0, streams)
    return Conversation(request.timestamp / 1000, [Turn(tuple(pieces), max(request.output_length, 1))])


def _weka_turns(record: _WekaConversation, streams: Streams) -> list[Turn]:
    """Tools and system prompt are the same for everyone, which ids local to a conversation cannot show."""
    scope = 0 if record.hash_id_scope == "global" else streams.fresh()
    preamble_tokens = record.tool_tokens + record.system_tokens if scope else 0
    turns: list[Turn] = []
    opening, replied_at = None, 0.0
    for entry in _flatten(record.requests):
        runs = entry.hash_runs or _runs(entry.hash_ids or [])
        pieces = _pieces(runs, record.block_size, entry.prompt_tokens or 1, scope, streams)
        end, stream = pieces[0]
        opening = opening or stream
        if preamble_tokens and stream == opening:
            pieces.insert(0, (min(end, preamble_tokens), streams.named("preamble")))
        pause_s = entry.t - replied_at if entry.think_time is None else entry.think_time
        turns.append(Turn(tuple(pieces), entry.out or 1, max(pause_s, 0.0)))
        replied_at = entry.t + (entry.api_time or 0.0)
    return turns


def _flatten(entries: list[_WekaEntry]) -> Iterator[_WekaEntry]:
    """An agent waits for its subagent, so their requests form one sequence."""
    for entry in entries:
        yield from [entry] if entry.requests is None else _flatten(entry.requests)


def _runs(block_ids: list[int]) -> list[_Run]:
    runs: list[_Run] = []
    for block_id in block_ids:
        if runs and sum(runs[-1]) == block_id:
            runs[-1] = (runs[-1][0], runs[-1][1] + 1)
        else:
            runs.append((block_id, 1))
    return runs


def _pieces(
    runs: Iterable[_Run], block_tokens: int, prompt_tokens: int, scope: int, streams: Streams
) -> list[Piece]:
    pieces: list[Piece] = []
    end, stream = 0, scope
    for first, blocks in runs:
        if end + (blocks - 1) * block_tokens >= prompt_tokens:
            raise ValueError(
                f"It lists more blocks of {block_tokens} tokens than its {prompt_tokens} tokens fill"
            )
        stream = streams.named((stream, end, first))
        end = min(end + blocks * block_tokens, prompt_tokens)
        pieces.append((end, stream))
    if end < prompt_tokens:
        pieces.append((prompt_tokens, streams.fresh()))
    return pieces
