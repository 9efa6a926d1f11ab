"""`python -m benchmarks.report` draws the plot, and fills the tables of docs/performance.md."""

import json
import re
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.run import RESULTS

DOCS = Path(__file__).parents[1] / "docs"
OURS = ("ckptflow --direct", "load_into")


def rough(number):
    """Two digits, which is all that the noise allows."""
    return f"{float(f'{number:.2g}'):,g}"


def table(workloads, compared=True):
    lines = [
        "| Workload | Command | Seconds | Peak MB | Best, over ours |",
        "|---|---|--:|--:|--:|",
    ]
    for workload, rows in workloads.items():
        ours = next((min(row["seconds"]) for name, row in rows.items() if name in OURS), None)
        for number, (name, row) in enumerate(rows.items()):
            best, worst = min(row["seconds"]), max(row["seconds"])
            ratio = f"{best / ours:.1f}" if compared and ours and name not in OURS else ""
            cells = [workload * (number == 0), f"**{name}**" if name in OURS else name]
            cells += [
                " to ".join(dict.fromkeys(map(rough, (best, worst)))),
                rough(row["mb"]),
                ratio,
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def cpu_table(jobs):
    lines = [
        "| Job | CPU seconds | Over those of `cp` | Under the GIL | Seconds of that to start and "
        "plan | Seconds after that |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for job, rows in jobs.items():
        ours, copy = min(rows["ours"]["cpu"]), min(rows["cp"]["cpu"])
        gil, planning = rows["ours"]["gil"], rows["ours"]["gil to plan"]
        cells = job, rough(ours), f"{ours / copy:.1f}", f"{gil / ours:.0%}"
        lines.append(f"| {' | '.join((*cells, rough(planning), rough(gil - planning)))} |")
    return "\n".join(lines)


def dask_table(jobs):
    lines = ["| Export | Runs on | Seconds | The scheduler's CPU seconds |", "|---|---|--:|--:|"]
    for job, rows in jobs.items():
        for number, (name, row) in enumerate(rows.items()):
            scheduler = rough(row["scheduler"]) if "scheduler" in row else ""
            cells = job * (number == 0), name, rough(min(row["seconds"])), scheduler
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


TABLES = {"cpu": cpu_table, "dask": dask_table, "stop": partial(table, compared=False)}


def plot(workloads):
    figure = Figure((9, 5.5), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True)
    rows = [
        (f"{w}: {name}", name, row) for w, rows in workloads.items() for name, row in rows.items()
    ]
    colours = [{OURS[0]: "#2a7f62", "kernel copy": "#ccc"}.get(name, "#778") for _, name, _ in rows]
    for axes, title, values in (
        (times, "Seconds, best, into memory", [min(row["seconds"]) for *_, row in rows]),
        (memory, "Peak memory, MB", [row["mb"] for *_, row in rows]),
    ):
        axes.bar_label(axes.barh([label for label, *_ in rows], values, color=colours), padding=2)
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.18, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    times.invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    results, page = json.loads(RESULTS.read_text()), DOCS / "performance.md"
    text = page.read_text()
    for group, workloads in results.items():
        block = rf"(?<=<!-- {group} -->\n).*?(?=<!-- end -->)"
        filled = TABLES.get(group, table)(workloads) + "\n"
        text = re.sub(block, filled, text, count=1, flags=re.DOTALL)
    page.write_text(text)
    if "memory" in results:
        plot(results["memory"])
