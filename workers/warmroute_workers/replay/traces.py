"""Reads Mooncake and WEKA traces, and our own captures."""

import codecs
import gzip
import lzma
import zlib
from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.gateway.capture import RequestLine
from warmroute_workers.replay.captures import captured_settings, read_capture, request_lines
from warmroute_workers.replay.workload import Conversation, Piece, Streams, Turn, cut_pieces

_MOONCAKE_BLOCK_TOKENS = 512
# WEKA traces have no common clock, so conversations start at random, this far apart on average.
_WEKA_START_GAP_S = 120.0
# What a reply took where a WEKA trace does not say, and the least that a repaired pause can be.
_WEKA_FIRST_TOKEN_S, _WEKA_TOKENS_PER_S, _WEKA_LEAST_PAUSE_S = 2.0, 55.0, 0.2
_FINISH_REASONS = {"tool_use": "tool_calls", "end_turn": "stop"}

_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(gt=0)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]  # the bounds also refuse the texts "inf" and "nan"
_Span = Annotated[float, Meta(ge=-1e15, le=1e15)]
_Run = tuple[int, _Positive]  # the first of some consecutive block ids, and their number


class _MooncakeRequest(Struct):
    timestamp: _Time
    input_length: _Positive
    output_length: _Count
    hash_ids: list[int]


class _WekaEntry(Struct):
    """A request, or a subagent with requests of its own."""

    t: _Time = 0.0
    type: str | None = None
    prompt_tokens: _Positive | None = field(default=None, name="in")
    out: _Count | None = None
    hash_runs: list[_Run] | None = None
    hash_ids: list[int] | None = None
    think_time: _Span | None = None
    api_time: _Span | None = None
    stop: str | None = None
    duration_ms: _Span | None = None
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


def read_trace(
    path: Path, seed: int = 0, *, fan_out: bool = False, model: str | None = None
) -> list[Conversation]:
    """JSON Lines or one JSON array, plain, .gz or .xz; or a folder of WEKA's .json files.

    With `fan_out`, subagents that ran at the same time do so again. Without it they take turns.
    """
    streams, random = Streams(), Random(seed)
    conversations: list[Conversation] = []
    is_weka, start_s = None, 0.0
    if is_capture := _is_capture(path):
        conversations = read_capture(_documents(path), model)
    for place, document in () if is_capture else _documents(path):
        try:
            if is_weka is None:
                is_weka = "requests" in msgspec.json.decode(document, type=dict[str, msgspec.Raw])
            if is_weka:
                record = msgspec.json.decode(document, type=_WekaConversation, strict=False)
                conversations.append(
                    Conversation(start_s, _WekaReader(record, streams, fan_out).turns(record.requests))
                )
                start_s += random.expovariate(1 / _WEKA_START_GAP_S)
            else:
                request = msgspec.json.decode(document, type=_MooncakeRequest, strict=False)
                conversations.append(_mooncake(request, streams))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{place}: {error}") from None
    conversations = sorted((each for each in conversations if each.turns), key=lambda each: each.start_s)
    if not conversations:
        raise SetupError(f"{path} holds no requests.")
    return [Conversation(each.start_s - conversations[0].start_s, each.turns) for each in conversations]


def trace_settings(path: Path, model: str | None = None) -> dict[str, float | str]:
    """What a trace says of the fleet that served it. Only a capture does."""
    return captured_settings(_documents(path), model) if _is_capture(path) else {}


def recorded_requests(path: Path, model: str | None = None) -> list[RequestLine]:
    """What real workers did with the requests. Only a capture says."""
    return request_lines(_documents(path), model) if path.exists() and _is_capture(path) else []


def _is_capture(path: Path) -> bool:
    return next((b'"warmroute-capture"' in document for _, document in _documents(path)), False)


def _documents(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        if path.is_dir() or (path.suffix == ".json" and _is_one_document(path)):
            for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
                yield str(file), file.read_bytes().removeprefix(codecs.BOM_UTF8)
            return
        opener = lzma.open if path.suffix == ".xz" else gzip.open if path.suffix == ".gz" else open
        with opener(path, "rb") as lines:
            is_first = True
            for number, line in enumerate(lines, 1):
                document = line.removeprefix(codecs.BOM_UTF8).strip()
                if is_first and document.startswith(b"["):
                    entries = msgspec.json.decode(document + lines.read(), type=list[msgspec.Raw])
                    yield from ((f"{path}, entry {n}", bytes(each)) for n, each in enumerate(entries, 1))
                elif document:
                    is_first = False
                    yield f"{path}, line {number}", document
    except (OSError, EOFError, msgspec.DecodeError, RecursionError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _is_one_document(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().removeprefix(codecs.BOM_UTF8).strip() == b"{"


def _mooncake(request: _MooncakeRequest, streams: Streams) -> Conversation:
    pieces = _pieces(_runs(request.hash_ids), _MOONCAKE_BLOCK_TOKENS, request.input_length, 0, streams)
    return Conversation(request.timestamp / 1000, [Turn(tuple(pieces), max(request.output_length, 1))])


class _WekaReader:
    """Tools and system prompt are the same for everyone, which ids local to a conversation cannot show."""

    def __init__(self, record: _WekaConversation, streams: Streams, fan_out: bool) -> None:
        self._block_tokens = record.block_size
        self._streams = streams
        self._fan_out = fan_out
        self._scope = 0 if record.hash_id_scope == "global" else streams.fresh()
        self._preamble_tokens = record.tool_tokens + record.system_tokens if self._scope else 0
        self._opening: int | None = None
        self._previous = _WekaEntry(requests=[])

    def turns(self, entries: list[_WekaEntry]) -> list[Turn]:
        turns: list[Turn] = []
        for group in _simultaneous(entries):
            if self._fan_out and len(group) > 1 and turns and not turns[-1].subagents:
                starts = [
                    Conversation(each.t - group[0].t, self.turns(each.requests or [])) for each in group
                ]
                turns[-1] = replace(turns[-1], subagents=tuple(each for each in starts if each.turns))
                continue
            # An agent waits for its subagent, so their requests form one sequence.
            for entry in group:
                turns += [self._turn(entry)] if entry.requests is None else self.turns(entry.requests)
        return [*map(self._with_echo, turns, turns[1:]), *turns[-1:]]

    def _with_echo(self, turn: Turn, following: Turn) -> Turn:
        """A prompt that repeats all blocks of the one before is taken to repeat its reply too."""
        listed_tokens = turn.prompt_tokens - turn.prompt_tokens % self._block_tokens
        if cut_pieces(turn.pieces, listed_tokens) != cut_pieces(following.pieces, listed_tokens):
            return turn
        return replace(turn, echoed=cut_pieces(following.pieces, turn.prompt_tokens + turn.output_tokens))

    def _turn(self, entry: _WekaEntry) -> Turn:
        runs = entry.hash_runs or _runs(entry.hash_ids or [])
        pieces = _pieces(runs, self._block_tokens, entry.prompt_tokens or 1, self._scope, self._streams)
        end, stream = pieces[0]
        self._opening = self._opening or stream
        if self._preamble_tokens and stream == self._opening:
            pieces.insert(0, (min(end, self._preamble_tokens), self._streams.named("preamble")))
        pause_s, self._previous = _pause_s(self._previous, entry), entry
        return Turn(tuple(pieces), entry.out or 1, pause_s, _FINISH_REASONS.get(entry.stop or ""))


def _pause_s(previous: _WekaEntry, entry: _WekaEntry) -> float:
    """WEKA's `think_time` overstates most pauses, so this is an estimate of the true one."""
    reply_s = previous.api_time or _WEKA_FIRST_TOKEN_S + (previous.out or 0) / _WEKA_TOKENS_PER_S
    gap_s = entry.t - previous.t - reply_s
    pause_s = gap_s if entry.think_time is None else entry.think_time
    if previous.api_time is None and entry.t > previous.t:
        # After a reply that was not timed, `think_time` runs on from the last one that was.
        pause_s = min(pause_s, gap_s)
    if entry.type == "n":
        # The client first sent this request as a stream, and `think_time` includes that reply.
        pause_s -= entry.api_time or 0.0
    return max(pause_s, _WEKA_LEAST_PAUSE_S)


def _simultaneous(entries: list[_WekaEntry]) -> list[list[_WekaEntry]]:
    """Each request alone, and together the subagents that began before the one ahead had ended."""
    groups: list[list[_WekaEntry]] = []
    busy_until = -inf
    for entry in entries:
        if entry.requests is not None and entry.t <= busy_until and entry.t >= groups[-1][0].t:
            groups[-1].append(entry)
        else:
            groups.append([entry])
            busy_until = -inf
        if entry.requests is not None:
            busy_until = max(busy_until, entry.t + (entry.duration_ms or 0.0) / 1000)
    return groups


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
