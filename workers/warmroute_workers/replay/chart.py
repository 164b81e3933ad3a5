"""Latency against load, as an SVG picture."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from math import ceil, floor, log10

from msgspec import Struct

_WIDTH, _HEIGHT, _LEGEND_HEIGHT = 330, 230, 40
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 30, 44
_OURS = "#c2410c"
_COLORS = ("#64748b", "#a16207", "#0f766e", "#7c3aed", "#2563eb", "#be185d", "#4d7c0f", "#0891b2", "#111827")


class Panel(Struct):
    title: str
    load_name: str
    loads: Sequence[float]
    seconds: Mapping[str, Sequence[float]]  # by policy, one for each load


def draw(panels: Sequence[Panel], columns: int = 3) -> str:
    names = list(dict.fromkeys(name for panel in panels for name in panel.seconds))
    rivals = [name for name in names if name != "warmroute"]
    colors = {name: _COLORS[number % len(_COLORS)] for number, name in enumerate(rivals)}
    colors["warmroute"] = _OURS
    width, height = columns * _WIDTH, ceil(len(panels) / columns) * _HEIGHT + _LEGEND_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' height="{height}" font-family="sans-serif" font-size="11" fill="#334155">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for number, name in enumerate(names):
        x = 20 + number * (width - 30) // len(names)
        parts.append(f'<path d="M{x} 20h18" stroke="{colors[name]}" stroke-width="3"/>')
        parts.append(f'<text x="{x + 23}" y="24" font-size="12">{escape(name)}</text>')
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        parts.append(f'<g transform="translate({column * _WIDTH} {row * _HEIGHT + _LEGEND_HEIGHT})">')
        parts += [*_draw_panel(panel, colors), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _draw_panel(panel: Panel, colors: Mapping[str, str]) -> Iterator[str]:
    values = [value for series in panel.seconds.values() for value in series]
    ticks = _log_ticks(min(values), max(values))
    low, high, first, last = log10(ticks[0]), log10(ticks[-1]), min(panel.loads), max(panel.loads)

    def x(load: float) -> int:
        return round(_LEFT + (load - first) / (last - first or 1) * (_WIDTH - _LEFT - _RIGHT))

    def y(seconds: float) -> int:
        return round(_HEIGHT - _BOTTOM - (log10(seconds) - low) / (high - low) * (_HEIGHT - _TOP - _BOTTOM))

    yield f'<text x="{_LEFT}" y="18" font-size="12" font-weight="bold">{escape(panel.title)}</text>'
    for tick in ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}" stroke="#e2e8f0"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g} s</text>'
    for load in panel.loads:
        yield f'<text x="{x(load)}" y="{_HEIGHT - _BOTTOM + 15}" text-anchor="middle">{load:.3g}</text>'
    middle = (_LEFT + _WIDTH - _RIGHT) // 2
    yield f'<text x="{middle}" y="{_HEIGHT - 13}" text-anchor="middle">{escape(panel.load_name)}</text>'
    for name in sorted(panel.seconds, key=lambda name: name == "warmroute"):
        pairs = zip(panel.loads, panel.seconds[name], strict=True)
        points = " ".join(f"{x(load)},{y(seconds)}" for load, seconds in pairs)
        stroke = f'stroke="{colors[name]}" stroke-width="{3 if name == "warmroute" else 1.2}"'
        yield f'<polyline points="{points}" fill="none" {stroke}/>'


def _log_ticks(least: float, most: float) -> list[float]:
    """Round values from just below `least` to just above `most`."""
    steps = (1, 2, 5) if most < 30 * least else (1, 3) if most < 500 * least else (1,)
    powers = range(floor(log10(least)) - 1, ceil(log10(most)) + 2)
    ticks = [step * 10.0**power for power in powers for step in steps]
    first = max(tick for tick in ticks if tick <= least)
    last = min(tick for tick in ticks if tick > most)
    return [tick for tick in ticks if first <= tick <= last]
