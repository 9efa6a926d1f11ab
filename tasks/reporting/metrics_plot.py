"""An SVG of a training run's metrics over its steps, with one panel for each metric."""

from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from ckptcore.text import one_line
from ckptflow.intake.status import StepStatus

_WIDTH, _PANEL_HEIGHT, _LEGEND_HEIGHT, _COLUMNS = 800, 190, 26, 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 28, 34, 30  # the margins of a panel
_LINE, _BEST, _GRID = "#4e79a7", "#f28e2b", "#e4e4e4"


class _Point(NamedTuple):
    step: int
    value: float
    status: StepStatus


def plot_metrics(steps: Sequence[StepStatus], metrics: Sequence[str]) -> str | None:
    """Draw the metrics. Returns None if no step with a number has any of them."""
    series = {
        name: [
            _Point(s.step, s.metrics[name], s)
            for s in steps
            if s.step is not None and name in s.metrics
        ]
        for name in metrics
    }
    if not (series := {name: points for name, points in series.items() if points}):
        return None
    columns = min(len(series), _COLUMNS)
    width, panels = _WIDTH // columns, []
    for index, (name, points) in enumerate(series.items()):
        row, column = divmod(index, columns)
        shift = f"translate({column * width} {row * _PANEL_HEIGHT})"
        panels.append(f'<g transform="{shift}">{_panel(name, points, width)}</g>')
    height = -(-len(series) // columns) * _PANEL_HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
        f'height="{height + _LEGEND_HEIGHT}" font-family="sans-serif" font-size="12" fill="#333">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(panels)}'
        f"{_legend(height + 8)}</svg>"
    )


def _panel(name: str, points: list[_Point], width: int) -> str:
    steps, values = sorted({p.step for p in points}), [p.value for p in points]
    bottom, right = _PANEL_HEIGHT - _BOTTOM, width - _RIGHT
    x, y = _scale(steps, _LEFT, right), _scale(values, bottom - 6, _TOP)
    shapes = [f'<text x="{_LEFT}" y="20" font-weight="bold">{escape(one_line(name))}</text>']
    for value in sorted({min(values), min(values) / 2 + max(values) / 2, max(values)}):
        shapes.append(
            f'<path d="M{_LEFT} {y(value):.1f}H{right}" stroke="{_GRID}"/>'
            f'<text x="{_LEFT - 10}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.4g}</text>'
        )
    for step in _spaced(steps, x):
        shapes.append(
            f'<text x="{x(step):.1f}" y="{bottom + 16}" text-anchor="middle">{step}</text>'
        )
    line = " ".join(f"{x(p.step):.1f},{y(p.value):.1f}" for p in points)
    shapes.append(f'<polyline points="{line}" fill="none" stroke="{_LINE}" stroke-width="1.5"/>')
    for step, value, status in sorted(points, key=lambda point: point.status.best):
        shapes.append(_dot(x(step), y(value), status.best, is_kept=status.dest is not None))
    return "".join(shapes)


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    """Map the range of `values` to the pixels from `start` to `end`."""
    low, span = min(values) / 2, max(values) / 2 - min(values) / 2  # halves cannot overflow
    return lambda value: start + (end - start) * ((value / 2 - low) / span if span else 0.5)


def _spaced(steps: list[int], x: Callable[[float], float]) -> list[int]:
    """Choose steps whose labels do not overlap, beginning with the last step."""
    room, chosen = 8 * len(str(steps[-1])) + 16, [steps[-1]]
    for step in reversed(steps):
        if x(chosen[-1]) - x(step) >= room:
            chosen.append(step)
    return chosen


def _dot(x: float, y: float, is_best: bool, is_kept: bool) -> str:
    colour, radius = (_BEST, 5) if is_best else (_LINE, 3.5)
    fill = colour if is_kept else "#fff"
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{fill}" stroke="{colour}"/>'


def _legend(y: int) -> str:
    kinds = (("exported", False, True), ("removed", False, False), ("best", True, True))
    return "".join(
        _dot(_LEFT + 100 * index, y, is_best, is_kept)
        + f'<text x="{_LEFT + 100 * index + 10}" y="{y + 4}">{label}</text>'
        for index, (label, is_best, is_kept) in enumerate(kinds)
    )
