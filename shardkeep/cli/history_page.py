"""`history --html`: one page with inline SVG, which runs no script and fetches nothing."""

from __future__ import annotations

import contextlib
import html
import math
from collections.abc import Mapping, Sequence

from shardkeep.cli import history_table, terminal
from shardkeep.cli.history import History, Job, Resume, Save
from shardkeep.errors import UsageError
from shardkeep.shard_io.storage.base import StoragePath

_START = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="generator" content="shardkeep history">
"""
_COLORS = ("#2563eb", "#059669", "#9333ea", "#d97706", "#0891b2", "#be185d")
_RED = "#dc2626"
_GRID = 'stroke="#e5e7eb"'

# These are in pixels.
_TIMELINE_SIZE = 1000, 300
_CURVE_SIZE = 490, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 12, 28
_LABEL_GAP, _LABEL_HEIGHT, _DIGIT_WIDTH = 6, 11, 7
_LINE_WIDTH = 1.5
_KEPT_RADIUS, _DELETED_RADIUS, _END_RADIUS = 4.5, 1.3, 2.5

_TIME_TICKS = 5
_MOST_TICK_INTERVALS = 6
_MARGIN = 0.03
"""The room at each end of an axis, as a share of the values' range, or of a constant value."""
_LEAST_RELATIVE_MARGIN = 1e-12
"""Ticks that were any closer could round to the same float."""
_LARGEST_VALUE = 1e300
"""Beyond this and its inverse, the arithmetic of an axis could overflow or underflow."""
_STYLE = """
body { font: 15px system-ui, sans-serif; color: #1f2937; max-width: 1000px; margin: 2em auto }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.2em 0 .3em }
svg { width: 100% } svg text { font-size: 11px; fill: #6b7280 } small { color: #6b7280 }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: .3em .6em; text-align: right; border-bottom: 1px solid #e5e7eb }
.metrics { display: grid; grid-template-columns: 1fr 1fr; gap: 0 1em }
"""
Point = tuple[float, float]


def write(report: History, file: StoragePath) -> None:
    """The page replaces an earlier one, and no other file."""
    file.require_regular_if_present()
    with contextlib.suppress(FileNotFoundError):
        if file.read(len(_START)) not in (b"", _START.encode()):
            raise UsageError(
                f"{file} exists, and `shardkeep history` did not write it. Give --html another "
                "name, or delete that file."
            )
    file.write(_page(report).encode(errors="replace"))


def _text(value: object) -> str:
    return html.escape(terminal.escaped(value))


def _round_numbers(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 2))
    step = next(
        power * it for it in (0.5, 1, 2, 5) if (high - low) / (power * it) <= _MOST_TICK_INTERVALS
    )
    return [it * step for it in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _ticks(low: float, high: float) -> dict[float, str]:
    """Round numbers, and their labels. 15 digits tell them apart, and hide rounding errors."""
    return {it: f"{it:,.15g}" for it in _round_numbers(low, high)}


def _axis_range(values: Sequence[float], *, least_margin: float = 0) -> Point:
    low, high = min(values), max(values)
    margin = _MARGIN * (high - low or abs(high) or 1)
    margin = max(margin, least_margin, abs(high) * _LEAST_RELATIVE_MARGIN, 1 / _LARGEST_VALUE)
    return low - margin, high + margin


def _stroke(color: str) -> str:
    return f'stroke="{color}" stroke-width="{_LINE_WIDTH}"'


class _Chart:
    def __init__(self, xs: Point, ys: Point, size: tuple[int, int]) -> None:
        self.xs, self.ys = xs, ys
        self._width, self._height = size
        self._y_ticks = _ticks(*ys)
        self._left = max(_LEFT, _LABEL_GAP + _DIGIT_WIDTH * max(map(len, self._y_ticks.values())))
        self._parts: list[str] = []

    def _at(self, x: float, y: float) -> Point:
        (x0, x1), (y0, y1) = self.xs, self.ys
        across = self._left + (x - x0) / (x1 - x0) * (self._width - self._left - _RIGHT)
        down = _TOP + (y1 - y) / (y1 - y0) * (self._height - _TOP - _BOTTOM)
        return round(across, 1), round(down, 1)

    def axes(self, x_ticks: Mapping[float, str]) -> None:
        (x0, x1), (y0, _) = self.xs, self.ys
        for y, label in self._y_ticks.items():
            self.line([(x0, y), (x1, y)], _GRID)
            left, height = self._at(x0, y)
            self._label(left - _LABEL_GAP, height + _LABEL_HEIGHT // 3, "end", label)
        for x, label in x_ticks.items():
            across, bottom = self._at(x, y0)
            self._label(across, bottom + _LABEL_GAP + _LABEL_HEIGHT, "middle", label)

    def _label(self, x: float, y: float, anchor: str, text: str) -> None:
        self._parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>')

    def line(self, points: Sequence[Point], style: str) -> None:
        path = " ".join("{},{}".format(*self._at(*it)) for it in points)
        self._parts.append(f'<polyline points="{path}" fill="none" {style}/>')

    def dot(self, point: Point, radius: float, style: str, title: str) -> None:
        x, y = self._at(*point)
        circle = f'<circle cx="{x}" cy="{y}" r="{radius}" {style}>'
        self._parts.append(f"{circle}<title>{_text(title)}</title></circle>")

    def band(self, start: float, stop: float, title: str) -> None:
        (left, top), (right, bottom) = self._at(start, self.ys[1]), self._at(stop, self.ys[0])
        box = f'x="{left}" y="{top}" width="{right - left:.1f}" height="{bottom - top:.1f}"'
        self._parts.append(f'<rect {box} fill="{_RED}" opacity=".09"><title>{title}</title></rect>')

    def svg(self) -> str:
        return f'<svg viewBox="0 0 {self._width} {self._height}">{"".join(self._parts)}</svg>'


def _color(number: int) -> str:
    return _COLORS[(number - 1) % len(_COLORS)]


def _on_the_line(job: Job) -> list[Save]:
    """A flush commits after later fast saves, so where there are any, only they give the line."""
    return [it for it in job.checkpoints if not it.durable] or job.checkpoints


def _points(*groups: Sequence[Resume | Save]) -> list[Point]:
    return sorted((it.time, it.step) for group in groups for it in group)


def _timeline(jobs: Sequence[Job]) -> str:
    """The step over time. A job is a line, which drops where it goes back."""
    resumes = [it for job in jobs for it in job.resumes]
    if not (points := _points(resumes, *(job.checkpoints for job in jobs))):
        return ""
    times, steps = zip(*points, strict=True)
    since_first = _axis_range([it - times[0] for it in times], least_margin=1)
    start, stop = (times[0] + it for it in since_first)
    chart = _Chart((start, stop), _axis_range(steps, least_margin=1), _TIMELINE_SIZE)
    ticks = (start + (stop - start) * (it + 0.5) / _TIME_TICKS for it in range(_TIME_TICKS))
    chart.axes({it: history_table.clock(it) for it in ticks})
    for resume in resumes:
        if resume.saved and resume.lost_seconds:
            step, saved, time = resume.step, max(start, resume.saved), resume.time
            chart.band(saved, time, f"{terminal.duration(time - saved)} lost, back to step {step}")
            chart.line([(saved, step), (time, step)], f'stroke="{_RED}" stroke-dasharray="4 3"')
    for number, job in enumerate(jobs, 1):
        color = _color(number)
        chart.line(_points(job.resumes, _on_the_line(job)), _stroke(color))
        for it in (it for it in job.checkpoints if it.durable):
            paint = _RED if "diverged" in it.marks else color
            fill = "white" if "thinned" in it.marks else paint
            notes = [f"Job {number}", f"step {it.step}", *it.marks]
            title = ", ".join(notes if it.exists else [*notes, "deleted"])
            radius = _KEPT_RADIUS if it.exists else _DELETED_RADIUS
            chart.dot((it.time, it.step), radius, f'fill="{fill}" {_stroke(paint)}', title)
    return chart.svg()


def _curve(jobs: Sequence[Job], name: str) -> str:
    """A metric by step. NaN and infinite values, and those too large to scale, are left out."""
    pairs = ([(it.step, it.metrics.get(name)) for it in job.checkpoints] for job in jobs)
    lines = [
        [(x, y) for x, y in line if y is not None and abs(y) < _LARGEST_VALUE] for line in pairs
    ]
    if not (points := [point for line in lines for point in line]):
        return ""
    steps, values = zip(*points, strict=True)
    chart = _Chart(_axis_range(steps, least_margin=1), _axis_range(values), _CURVE_SIZE)
    chart.axes(_ticks(*chart.xs))
    for number, line in enumerate(lines, 1):
        starts = [at for at in range(len(line)) if not at or line[at][0] <= line[at - 1][0]]
        for start, stop in zip(starts, [*starts[1:], len(line)], strict=False):
            chart.line(line[start:stop], _stroke(_color(number)))
            step, value = line[stop - 1]
            title = f"step {step}: {value:.15g}"
            chart.dot((step, value), _END_RADIUS, f'fill="{_color(number)}"', title)
    return f"<div><h2>{_text(name)}</h2>{chart.svg()}</div>"


def _page(report: History) -> str:
    jobs, title = report.jobs, _text(report.root)
    rows = ["".join(f"<th>{it.capitalize()}</th>" for it in history_table.COLUMNS)]
    for number, job in enumerate(jobs, 1):
        others = "".join(f"<td>{_text(it)}</td>" for it in history_table.cells(number, job)[1:])
        rows.append(f'<th style="color: {_color(number)}">{number}</th>{others}')
    names = dict.fromkeys(name for job in jobs for it in job.checkpoints for name in it.metrics)
    return f"""{_START}<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1><p>{history_table.summary(report)}</p>
<h2>Step over time (UTC)</h2>{_timeline(jobs)}
<small>Each job has a color. Large dots are checkpoints that exist, hollow if thinned; small ones
have been deleted; red ones have diverged. A red band is the time from a save to its resume.</small>
<h2>Jobs</h2><table>{"".join(f"<tr>{it}</tr>" for it in rows)}</table>
<div class="metrics">{"".join(_curve(jobs, name) for name in names)}</div></html>
"""
