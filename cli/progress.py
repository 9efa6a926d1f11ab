"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptcore.util.periodic import every
from ckptcore.util.sizes import format_size
from ckptcore.workspace.run import Run
from ckptflow.cli.output import say

_LOG_EVERY = 10  # seconds

Drawing = tuple[Callable[[str, int, int], None], float]  # a function that draws, and its pause


@contextmanager
def progress(dest: str) -> Iterator[None]:
    """Show the progress of the export that this process writes to `dest`."""
    with _bar() if sys.stderr.isatty() else _lines() as (draw, pause):

        def follow() -> None:
            if run := Run.on(dest):
                draw(*run.progress())

        with every(pause, follow):
            yield


@contextmanager
def _bar() -> Iterator[Drawing]:
    from rich import progress as rich
    from rich.console import Console

    columns = (rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
    with rich.Progress(
        "{task.description}",
        rich.BarColumn(),
        *columns,
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        tasks = {"": bar.add_task("starting", total=None)}

        def draw(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[stage] = bar.add_task(stage, total=total or None)
            bar.update(tasks[stage], completed=done)

        yield draw, 0.1


@contextmanager
def _lines() -> Iterator[Drawing]:
    last = {"": (0, time.monotonic())}

    def draw(stage: str, done: int, total: int) -> None:
        before, then = last.get(stage, (done, 0.0))
        last[stage] = done, time.monotonic()
        rate = (done - before) / (time.monotonic() - then)
        pace = f", {format_size(rate)}/s, {(total - done) / rate:.0f} s left" if rate > 0 else ""
        say(
            f"{stage}: {format_size(done)} of {format_size(total)}{pace}"
            if total
            else f"{stage} ..."
        )

    yield draw, _LOG_EVERY
