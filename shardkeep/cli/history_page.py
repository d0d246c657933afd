"""`history --html`: one page with inline SVG, which runs no script and fetches nothing."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence

from shardkeep.cli import history, terminal
from shardkeep.cli.history import Row

_COLORS = ("#2563eb", "#059669", "#9333ea", "#d97706", "#0891b2", "#be185d")
_RED = "#dc2626"
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 12, 28
_STYLE = """
body { font: 15px system-ui, sans-serif; color: #1f2937; max-width: 1000px; margin: 2em auto }
h1 { font-size: 1.4em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.2em 0 .3em }
svg { width: 100% } svg text { font-size: 11px; fill: #6b7280 } small { color: #6b7280 }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: .3em .6em; text-align: right; border-bottom: 1px solid #e5e7eb }
.metrics { display: grid; grid-template-columns: 1fr 1fr; gap: 0 1em }
"""
Point = tuple[float, float]


def _text(value: object) -> str:
    return html.escape(terminal.escaped(value))


def _round_numbers(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 2))
    step = next(power * it for it in (0.5, 1, 2, 5) if (high - low) / (power * it) <= 6)
    return [it * step for it in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.5g}"


class _Chart:
    def __init__(self, points: Sequence[Point], width: int, height: int) -> None:
        self._width, self._height, self._parts = width, height, list[str]()
        self.xs, self.ys = (self._range(values) for values in zip(*points, strict=True))

    @staticmethod
    def _range(values: Sequence[float]) -> Point:
        low, high = min(values), max(values)
        margin = max((high - low) * 0.03, abs(high) * 1e-12, 1e-300) if high > low else 0
        margin = margin or max(1.0, abs(high) * 1e-9)
        return low - margin, high + margin

    def _at(self, x: float, y: float) -> Point:
        (x0, x1), (y0, y1) = self.xs, self.ys
        across = _LEFT + (x - x0) / (x1 - x0) * (self._width - _LEFT - _RIGHT)
        down = _TOP + (y1 - y) / (y1 - y0) * (self._height - _TOP - _BOTTOM)
        return round(across, 1), round(down, 1)

    def axes(self, x_ticks: Sequence[float], x_label: Callable[[float], str]) -> None:
        for y in _round_numbers(*self.ys):
            self.line([(self.xs[0], y), (self.xs[1], y)], 'stroke="#e5e7eb"')
            self._label(_LEFT - 6, self._at(0, y)[1] + 4, "end", _number(y))
        for x in x_ticks:
            self._label(self._at(x, 0)[0], self._height - 10, "middle", x_label(x))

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


def _on_the_line(job: Row) -> list[Row]:
    """A flush commits after later fast saves, so where there are any, only they give the line."""
    return [it for it in job["checkpoints"] if not it["durable"]] or job["checkpoints"]


def _timeline(jobs: Sequence[Row]) -> str:
    """The step over time. A job is a line, which drops where it goes back."""
    lines = [
        sorted((it["time"], it["step"]) for it in (*job["resumes"], *_on_the_line(job)))
        for job in jobs
    ]
    events = (it for job in jobs for it in (*job["resumes"], *job["checkpoints"]))
    if not (points := [(it["time"], it["step"]) for it in events]):
        return ""
    chart = _Chart(points, 1000, 300)
    start, stop = chart.xs
    chart.axes([start + (stop - start) * (it + 0.5) / 5 for it in range(5)], history.clock)
    for resume in (it for job in jobs for it in job["resumes"] if it["lost_seconds"]):
        step, saved, time = resume["step"], max(start, resume["saved"]), resume["time"]
        chart.band(saved, time, f"{terminal.duration(time - saved)} lost, back to step {step}")
        chart.line([(saved, step), (time, step)], f'stroke="{_RED}" stroke-dasharray="4 3"')
    for number, (job, line) in enumerate(zip(jobs, lines, strict=True), 1):
        color = _color(number)
        chart.line(line, f'stroke="{color}" stroke-width="1.5"')
        for it in (it for it in job["checkpoints"] if it["durable"]):
            paint = _RED if "diverged" in it["marks"] else color
            fill = "white" if "thinned" in it["marks"] else paint
            notes = [f"Job {number}", f"step {it['step']}", *it["marks"]]
            title = ", ".join(notes if it["exists"] else [*notes, "deleted"])
            style = f'fill="{fill}" stroke="{paint}" stroke-width="1.5"'
            chart.dot((it["time"], it["step"]), 4.5 if it["exists"] else 1.3, style, title)
    return chart.svg()


def _curve(jobs: Sequence[Row], name: str) -> str:
    """A metric by step. NaN and infinite values, and those too large to scale, are left out."""
    pairs = ([(it["step"], it["metrics"].get(name)) for it in job["checkpoints"]] for job in jobs)
    lines = [[(x, y) for x, y in line if y is not None and abs(y) < 1e300] for line in pairs]
    if not (points := [point for line in lines for point in line]):
        return ""
    chart = _Chart(points, 490, 220)
    chart.axes(_round_numbers(*chart.xs), _number)
    for number, line in enumerate(lines, 1):
        starts = [at for at in range(len(line)) if not at or line[at][0] <= line[at - 1][0]]
        for start, stop in zip(starts, [*starts[1:], len(line)], strict=False):
            chart.line(line[start:stop], f'stroke="{_color(number)}" stroke-width="1.5"')
            step, value = line[stop - 1]
            chart.dot((step, value), 2.5, f'fill="{_color(number)}"', f"step {step}: {value:.6g}")
    return f"<div><h2>{_text(name)}</h2>{chart.svg()}</div>"


def page(report: Row) -> str:
    jobs, title = report["jobs"], _text(report["root"])
    rows = ["".join(f"<th>{it.capitalize()}</th>" for it in history.COLUMNS)]
    for number, job in enumerate(jobs, 1):
        others = "".join(f"<td>{_text(it)}</td>" for it in history.cells(number, job)[1:])
        rows.append(f'<th style="color: {_color(number)}">{number}</th>{others}')
    names = dict.fromkeys(
        name for job in jobs for it in job["checkpoints"] for name in it["metrics"]
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1><p>{history.summary(report)}</p>
<h2>Step over time (UTC)</h2>{_timeline(jobs)}
<small>Each job has a color. Large dots are checkpoints that exist, hollow if thinned; small ones
have been deleted; red ones have diverged. A red band is the time from a save to its resume.</small>
<h2>Jobs</h2><table>{"".join(f"<tr>{it}</tr>" for it in rows)}</table>
<div class="metrics">{"".join(_curve(jobs, name) for name in names)}</div></html>
"""
