"""Draws each run's queries over time, one panel a run, as SVG."""

import math
from collections import Counter

from scenario import MODES, Run

WIDTH, LEFT, RIGHT, TOP = 820, 64, 16, 44
PANEL, PLOT = 158, 96
BIN_SECONDS = 0.25
COLOURS = {"off": "#8c959f", "look-aside": "#d4770b", "herdless": "#0969da"}


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{fill}"/>'


def bins(run: Run) -> Counter[int]:
    began = run.phases[0].began
    return Counter(int((at - began) / BIN_SECONDS) for phase in run.phases for at in phase.queries)


def axis_top(runs: list[Run]) -> int:
    """The highest bar, rounded up to two significant digits."""
    highest = max(max(bins(run).values()) for run in runs)
    step = 10 ** max(len(str(highest)) - 2, 0)
    return int(math.ceil(highest / step) * step)


def panel(run: Run, top: float, most: int, per_second: float) -> list[str]:
    def x(at: float) -> float:
        return LEFT + (at - run.phases[0].began) * per_second

    roof = top + 42
    floor = roof + PLOT
    down, up = map(x, run.outage)
    colour = COLOURS[run.mode]
    parts = [
        text(LEFT, top + 14, MODES[run.mode], style='font-weight="bold" font-size="14"'),
        box(down, roof, up - down, PLOT, "#ffebe9"),
        text((down + up) / 2, roof + 18, "database down", "middle", 'fill="#a40e26"'),
    ]
    for y, level in ((roof, most), (floor, 0)):
        parts.append(box(LEFT, y, WIDTH - LEFT - RIGHT, 1, "#d0d7de"))
        parts.append(text(LEFT - 8, y + 4, f"{level:,}", "end"))
    for phase in run.phases:
        parts.append(box(x(phase.began), roof - 18, 1, PLOT + 18, "#d0d7de"))
        words = f"{phase.name}: {len(phase.queries):,}"
        if phase.failed:
            words += f', <tspan fill="#a40e26">and {phase.failed:,} failed requests</tspan>'
        parts.append(text(x(phase.began) + 5, roof - 6, words))
    bar = BIN_SECONDS * per_second
    for index, count in sorted(bins(run).items()):
        height = max(count / most * PLOT, 1)
        parts.append(box(LEFT + index * bar + 1, floor - height, bar - 2, height, colour))
    return parts


def draw(runs: list[Run]) -> str:
    seconds = max(run.phases[-1].ended - run.phases[0].began for run in runs) + BIN_SECONDS
    per_second = (WIDTH - LEFT - RIGHT) / seconds
    bottom = TOP + PANEL * len(runs)
    height = bottom + 14
    title = f"Queries in PostgreSQL per {BIN_SECONDS} s (the top panel has its own scale)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        box(0, 0, WIDTH, height, "#ffffff"),
        text(LEFT, 26, title, style='font-size="15"'),
    ]
    cached = [run for run in runs if run.mode != "off"]
    for index, run in enumerate(runs):
        most = axis_top(cached if run in cached else [run])
        parts += panel(run, TOP + index * PANEL, most, per_second)
    for second in range(0, int(seconds) + 1, 2):
        parts.append(text(LEFT + second * per_second, bottom, f"{second} s", "middle"))
    return "\n".join([*parts, "</svg>\n"])
