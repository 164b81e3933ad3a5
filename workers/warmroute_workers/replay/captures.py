"""Reads what `--capture` wrote: finds the conversations in it, and the fleet that served them."""

import binascii
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from warmroute.errors import SetupError
from warmroute.gateway.capture import CAPTURE_FORMAT, HASH_BYTES, FleetLine, RequestLine, Start
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.keys import shared_blocks
from warmroute_workers.replay.workload import Conversation, Piece, Streams, Turn, cut_pieces
from warmroute_workers.sim.layouts import layout_text

Documents = Iterable[tuple[str, bytes]]  # each line with its place

_decode = msgspec.json.Decoder(Start | FleetLine | RequestLine, strict=False).decode
_MAX_TOKENS = 1 << 24
_MAX_SECONDS = 1e10
_SAME_MOMENT_S = 0.05  # a client can send its next turn before the router has noted the end of the last
# Blocks so large that a prompt has only this many cost about half a point of hit rate.
_BLOCKS_IN_A_PROMPT = 100
_LARGEST_BLOCK_TOKENS = 512


class Recorded(Struct):
    """What the real workers did."""

    hit_rate: float | None  # None if they reported no cached tokens
    e2e_mean_s: float


class _Request(Struct, eq=False):
    line: RequestLine
    path: "list[tuple[int, _Run]]"  # each run on its way, with the depth at which it leaves it
    previous: "_Request | None" = None
    following: "_Request | None" = None
    shared_blocks: int = 0  # with `previous`


class _Run(Struct, eq=False):
    """Consecutive blocks, from depth `start` on."""

    start: int
    hashes: "array[int]"
    stream: int
    latest: _Request | None = None  # of those that end here


def read_capture(documents: Documents, model: str | None = None) -> list[Conversation]:
    """`model` is needed only if the capture has several."""
    streams = Streams()
    runs: dict[int, _Run] = {}
    requests: dict[str, _Request] = {}
    for place, line in _lines_of(documents, model):
        if isinstance(line, RequestLine):
            try:
                requests[line.id] = _place(line, requests, runs, streams)
            except ValueError as error:
                raise SetupError(f"{place}: {error}") from None
    evidence = [tokens > 0 for each in requests.values() if (tokens := _seen_echo_tokens(each)) is not None]
    usually_echoed = 2 * sum(evidence) > len(evidence)
    return [
        Conversation(first.line.start_unix_s, list(_turns(first, streams, usually_echoed)))
        for first in requests.values()
        if first.previous is None
    ]


def captured_settings(documents: Documents, model: str | None = None) -> dict[str, float | str]:
    """The settings of `replay` that describe the capture's own fleet and leave its traffic as it was."""
    fleets: Counter[tuple[int, int, CacheLayout, int]] = Counter()
    fleet, tier_tokens, prompts, longest = None, 0, [], 1
    for _, line in _lines_of(documents, model):
        if isinstance(line, FleetLine):
            layout = line.layout or CacheLayout.plain(line.block_tokens)
            fleet = max(line.workers, 1), line.prefill_workers, layout, line.cache_tokens
            tier_tokens = line.cpu_tier_tokens or tier_tokens
        elif fleet:
            fleets[fleet] += 1
            prompts.append(line.prompt_tokens)
            longest = max(longest, line.prompt_tokens + max(line.output_tokens, 1))
    if not fleets:
        return {}
    workers, prefill_workers, layout, cache_tokens = fleets.most_common(1)[0][0]
    return {
        "workers": workers,
        "prefill_workers": prefill_workers,
        "block_tokens": _simulated_block_tokens(layout, fmean(prompts)),
        "cache_layout": layout_text(layout),
        "cache_tokens": cache_tokens,
        "cpu_tier_tokens": tier_tokens,
        "context_tokens": longest,
        "max_pause_s": _MAX_SECONDS,
    }


def request_lines(documents: Documents, model: str | None = None) -> list[RequestLine]:
    return [line for _, line in _lines_of(documents, model) if isinstance(line, RequestLine)]


def recorded(lines: Sequence[RequestLine]) -> Recorded | None:
    if not lines:
        return None
    prompt_tokens = sum(line.prompt_tokens for line in lines if line.cached_tokens is not None)
    cached_tokens = sum(line.cached_tokens or 0 for line in lines)
    return Recorded(
        cached_tokens / prompt_tokens if prompt_tokens else None, fmean(line.duration_s for line in lines)
    )


def _simulated_block_tokens(layout: CacheLayout, mean_prompt_tokens: float) -> int:
    """Larger blocks simulate faster. They are used only as far as a checkpoint takes the same memory."""
    size, groups = layout.block_tokens, layout.groups
    if any(group.kind == "state" or group.block_tokens != size for group in groups):
        return size
    largest = min(mean_prompt_tokens / _BLOCKS_IN_A_PROMPT, _LARGEST_BLOCK_TOKENS)
    while 2 * size <= largest and not any(group.span_tokens % (2 * size) for group in groups):
        size *= 2
    return size


def _lines_of(documents: Documents, model: str | None) -> Iterator[tuple[str, FleetLine | RequestLine]]:
    """A line may be cut short at the end, or before a new start, where its writer was killed."""
    models: dict[str, None] = {}
    damage = None
    for place, document in documents:
        try:
            line = _decode(document)
            _check(line)
        except (ValueError, RecursionError) as error:
            if damage or document.endswith(b"}"):
                raise damage or SetupError(f"{place}: {error}") from None
            damage = SetupError(f"{place}: {error}")
            continue
        if isinstance(line, Start):
            damage = None
        elif damage:
            raise damage
        else:
            models[line.model] = None
            if line.model == (model or next(iter(models))):
                yield place, line
    if (len(models) > 1 and model is None) or (model and models and model not in models):
        raise SetupError(
            f"The capture holds {', '.join(map(repr, models))}. Name one with --served-model-name."
        )


def _check(line: Start | FleetLine | RequestLine) -> None:
    if isinstance(line, Start):
        if line.format != CAPTURE_FORMAT:
            raise ValueError(
                f"This capture has format {line.format}, and this release reads {CAPTURE_FORMAT}"
            )
        return
    if isinstance(line, FleetLine):
        counts = line.workers, line.prefill_workers, line.cpu_tier_tokens
        is_possible = 0 < line.block_tokens <= line.cache_tokens and min(counts) >= 0
        if line.layout:
            sizes = [group.block_tokens for group in line.layout.groups]
            is_possible = is_possible and min(sizes, default=0) > 0
    else:
        counts = line.prompt_tokens, line.block_tokens, line.output_tokens + 1
        times = line.start_unix_s, line.duration_s
        is_possible = all(0 < n < _MAX_TOKENS for n in counts) and all(0 <= s < _MAX_SECONDS for s in times)
        is_possible = is_possible and 0 <= line.changed_tokens < _MAX_TOKENS
    if not is_possible:
        raise ValueError("A count or a time is out of range")


def _place(
    line: RequestLine, requests: dict[str, _Request], runs: dict[int, _Run], streams: Streams
) -> _Request:
    depth, path = _shared_path(line, requests)
    data = binascii.a2b_base64(line.hashes, strict_mode=True)
    listed = array(
        "Q", [int.from_bytes(data[at : at + HASH_BYTES]) for at in range(0, len(data), HASH_BYTES)]
    )
    if depth + len(listed) != line.prompt_tokens // line.block_tokens:
        raise ValueError(f"Its hashes do not fit its {line.prompt_tokens} tokens")
    new = listed[_follow(path, listed, runs) :]
    request, depth = _Request(line, path), path[-1][0] if path else 0
    if path:
        _link(request, path[-1][1].latest, depth)
    if new:
        if path and (run := path[-1][1]).start + len(run.hashes) == depth:
            path.pop()
        else:
            run = runs[new[0]] = _Run(depth, array("Q"), streams.fresh())
        run.hashes.extend(new)
        path.append((depth + len(new), run))
    if new or request.previous:
        path[-1][1].latest = request
    return request


def _follow(path: list[tuple[int, _Run]], hashes: "array[int]", runs: dict[int, _Run]) -> int:
    """Extends the path by the hashes that another process has written before, and counts them."""
    done = 0
    while done < len(hashes):
        depth, run = path[-1] if path else (0, None)
        if run and run.hashes[depth - run.start : depth - run.start + 1] == hashes[done : done + 1]:
            path.pop()
        elif not (run := runs.get(hashes[done])) or run.start != depth:
            break
        count = shared_blocks(run.hashes[depth - run.start :], hashes, done)
        path.append((depth + count, run))
        done += count
    return done


def _shared_path(line: RequestLine, requests: dict[str, _Request]) -> tuple[int, list[tuple[int, _Run]]]:
    if line.shares is None:
        return 0, []
    earlier, depth = requests.get(line.shares[0]), line.shares[1]
    if earlier is None or not earlier.path or not 0 < depth <= earlier.path[-1][0]:
        raise ValueError(
            "It shares blocks with a request that is not above it. Cut a capture only at its end"
        )
    return depth, [(min(end, depth), run) for end, run in earlier.path if run.start < depth]


def _link(request: _Request, earlier: _Request | None, depth: int) -> None:
    """A request is the next turn of one that had ended, if it is longer and repeats at least half of it."""
    if earlier is None or earlier.following:
        return
    line, before = request.line, earlier.line
    shared = min(depth, earlier.path[-1][0])
    is_later = line.start_unix_s + _SAME_MOMENT_S >= before.start_unix_s + before.duration_s
    if is_later and line.prompt_tokens > before.prompt_tokens and 2 * shared >= earlier.path[-1][0]:
        earlier.following, request.previous, request.shared_blocks = request, earlier, shared


def _seen_echo_tokens(request: _Request) -> int | None:
    """How far the next turn's hit went into this one's reply. None if that hit cannot tell."""
    following, line = request.following, request.line
    if following is None or following.line.cached_tokens is None:
        return None
    prompt_end = line.prompt_tokens - line.prompt_tokens % line.block_tokens
    if (
        following.line.cached_tokens < prompt_end
        or line.prompt_tokens + line.output_tokens <= prompt_end + line.block_tokens
    ):
        return None
    return following.line.cached_tokens - prompt_end


def _turns(request: _Request | None, streams: Streams, usually_echoed: bool) -> Iterator[Turn]:
    pause_s = 0.0
    while request:
        line, following = request.line, request.following
        pieces = _pieces(request)
        if not pieces or pieces[-1][0] < line.prompt_tokens:
            pieces.append((line.prompt_tokens, streams.fresh()))
        turn = Turn(tuple(pieces), max(line.output_tokens, 1), pause_s, line.finish_reason)
        if following and following.shared_blocks == request.path[-1][0]:
            seen = _seen_echo_tokens(request)
            end = line.prompt_tokens + line.output_tokens * usually_echoed
            end = end if seen is None else following.shared_blocks * line.block_tokens + seen
            turn = replace(turn, echoed=cut_pieces(_pieces(following), end))
        yield turn
        if following:
            pause_s = max(following.line.start_unix_s - line.start_unix_s - line.duration_s, 0.0)
        request = following


def _pieces(request: _Request) -> list[Piece]:
    return [(end * request.line.block_tokens, run.stream) for end, run in request.path]
