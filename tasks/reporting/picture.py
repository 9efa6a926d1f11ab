"""An SVG of how the source's ranks flow into the output files."""

from collections import Counter
from html import escape

from ckptcore.text import one_line
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_store import PlannedFile, Summary

_MAX_FILES = 16
_ROW, _GAP, _BAR, _LEFT, _RIGHT, _WIDTH = 34, 8, 10, 130, 440, 800
_COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#76b7b2", "#b07aa1", "#edc948", "#9c755f")


def ranks_to_files(summary: Summary) -> str:
    """Draw a band from each rank to each file, as wide as its bytes. Many are drawn in groups."""
    files = [file for file in summary.files if file.tensors]
    step = max(1, -(-len(files) // _MAX_FILES))
    groups = [files[at : at + step] for at in range(0, len(files), step)]
    bands: Counter[tuple[int, int]] = Counter()
    for number, group in enumerate(groups):
        for file in group:
            bands.update({(rank, number): size for rank, size in file.from_ranks.items()})
    ranks = sorted({rank for rank, _ in bands})
    height = _ROW * max(len(ranks), len(groups), 3)
    scale = height / max(bands.total(), 1)
    sent = [sum(size for (r, _), size in bands.items() if r == rank) for rank in ranks]
    received = [sum(size for (_, g), size in bands.items() if g == n) for n in range(len(groups))]
    left, left_shapes = _column([_rank_label(r, summary) for r in ranks], sent, scale, _LEFT)
    right, right_shapes = _column([_file_label(g) for g in groups], received, scale, _RIGHT)
    bottom = max(left[-1], right[-1])
    shapes = []
    for (rank, number), size in sorted(bands.items()):
        row, width, middle = ranks.index(rank), size * scale, (_LEFT + _RIGHT) / 2
        start, end = left[row] + width / 2, right[number] + width / 2
        left[row] += width
        right[number] += width
        shapes.append(
            f'<path d="M{_LEFT + _BAR} {start:.1f}C{middle} {start:.1f} {middle} {end:.1f} '
            f'{_RIGHT} {end:.1f}" fill="none" stroke="{_COLOURS[row % len(_COLOURS)]}" '
            f'stroke-opacity=".6" stroke-width="{max(width, 0.5):.1f}"/>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom:.0f}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(shapes + left_shapes + right_shapes)}</svg>"
    )


def _column(
    labels: list[str], sizes: list[int], scale: float, x: int
) -> tuple[list[float], list[str]]:
    """Draw one column of bars. Returns the top of each bar and the end, and the shapes."""
    tops, shapes = [float(_GAP)], []
    anchor, text_x = ("end", x - 6) if x == _LEFT else ("start", x + _BAR + 6)
    for label, size in zip(labels, sizes, strict=True):
        top, height = tops[-1], max(size * scale, 1)
        shapes.append(
            f'<rect x="{x}" y="{top:.1f}" width="{_BAR}" height="{height:.1f}" fill="#444"/>'
            f'<text x="{text_x}" y="{top + height / 2 + 4:.1f}" text-anchor="{anchor}">'
            f"{escape(one_line(label))}</text>"
        )
        tops.append(top + max(height, 10) + _GAP)
    return tops, shapes


def _rank_label(group: int, summary: Summary) -> str:
    first = group * summary.ranks_per_group
    last = min(first + summary.ranks_per_group, summary.ranks) - 1
    return f"rank {first}" if first == last else f"ranks {first}-{last}"


def _file_label(files: list[PlannedFile]) -> str:
    more = f" +{len(files) - 1}" if len(files) > 1 else ""
    return f"{files[0].name}{more} ({format_size(sum(file.size for file in files))})"
