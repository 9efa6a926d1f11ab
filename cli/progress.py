"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptcore.evaluation.messages import Progress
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
def layer_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a function that shows which layer a model has reached."""
    if not sys.stderr.isatty():
        yield _LayerLines().show
        return
    from rich import progress as rich
    from rich.console import Console

    columns = ("{task.description}", rich.BarColumn(), rich.TimeRemainingColumn())
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("building the model", total=None)
        yield lambda at: bar.update(task, description=str(at), completed=at.share, total=1)


class _LayerLines:
    _next = 0.0

    def show(self, progress: Progress) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _LOG_EVERY
            say(f"eval: {progress}")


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
