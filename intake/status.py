"""The state of each step of each training run, for `ckptflow status` and the UI."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from ckptcore.checkpoint.names import natural_key
from ckptcore.errors import some
from ckptflow.intake import retention
from ckptflow.intake.decisions import Outcome, Status, decide
from ckptflow.intake.facts import Export, Observation, Save, TrainersBest
from ckptflow.intake.runs import position, step_number
from ckptflow.intake.site import Site

State = Literal[
    "exported", "stale", "exporting", "waiting", "failed", "cancelled", "removed", "skipped"
]


class StepStatus(NamedTuple):
    """One export, or one checkpoint that has none."""

    name: str  # its path in its run
    step: int | None
    state: State
    source: str
    dest: str | None  # None unless the export is there
    metrics: Mapping[str, float]
    cause: str = ""
    remedy: str = ""
    latest: bool = False
    best: bool = False


class RunStatus(NamedTuple):
    name: str  # its path under the source root, which is `.` for the root itself
    folder: str
    steps: list[StepStatus]  # by their numbers, and then those without a number

    def is_named_otherwise(self, step: StepStatus) -> bool:
        """Whether the step has an export that does not lie at the checkpoint's own path."""
        own_path = f"/{self.name}/{step.name}".removeprefix("/.")
        return step.dest is not None and not step.dest.endswith(own_path)


class _Row(NamedTuple):
    """A step before it is named and marked."""

    run: str
    source: str
    state: State
    export: Export | None = None
    metrics: Mapping[str, float] | None = None
    outcome: Outcome | None = None
    path: str | None = None  # under the source root, where that is not the source's own


def describe_runs(site: Site, observation: Observation) -> list[RunStatus]:
    runs = defaultdict(list)
    for row in _rows(site, observation):
        runs[row.run].append(row)
    return [
        _describe_run(site, run, rows, observation.trainers_best.get(run, TrainersBest()))
        for run, rows in sorted(runs.items(), key=lambda item: natural_key(item[0]))
    ]


def _rows(site: Site, observation: Observation) -> Iterator[_Row]:
    outcomes = decide(site, observation, {}).outcomes
    removed = {each.source: each for each in observation.removed}
    listed = set()  # the sources and export folders that have a row
    for save in observation.saves:
        state, outcome = _state_of(save, outcomes.get(save.source))
        row = _Row(save.run, save.source, state, outcome=outcome, path=save.found.path)
        listed |= {save.source, *(export.dest for export in save.exports)}
        for export in save.exports:
            if export.dest not in save.stale:
                yield row._replace(state="exported", export=export, outcome=None)
            else:
                is_news = state in ("failed", "cancelled", "exporting")
                yield row._replace(state=state if is_news else "stale", export=export)
        if not save.exports:
            around = position(save.source, site.sources).step or ""
            earlier = removed.get(save.source) or removed.get(around) if save.was_removed else None
            listed |= {earlier.source} if earlier else set()
            yield row._replace(metrics=earlier and earlier.metrics)
    runs = {save.run for save in observation.saves} | observation.trainers_best.keys()
    for export in observation.exports:
        if export.dest not in listed:
            run = (
                export.source
                if export.source in runs
                else position(export.source, site.sources).run
            )
            yield _Row(run, export.source, "exported", export)
    listed |= {export.source for export in observation.exports}
    for source, each in removed.items():
        if source not in listed:
            yield _Row(position(source, site.sources).run, source, "removed", metrics=each.metrics)


def _state_of(save: Save, outcome: Outcome | None) -> tuple[State, Outcome | None]:
    """Name the state of a checkpoint that has no current export, and give the reason."""
    attempts = save.attempts
    if save.error:
        return "failed", Outcome(Status.FAILED, save.error.cause, save.error.remedy)
    if outcome and outcome.status is Status.BUSY:
        return "exporting", None
    if outcome and outcome.status is Status.CANCELLED:
        return "cancelled", outcome
    if save.was_removed and not save.exports:
        return "removed", None
    if attempts and attempts.tries:
        return "failed", Outcome(Status.FAILED, attempts.cause, attempts.remedy)
    if outcome is None or outcome.status is Status.TOO_OLD:
        return "skipped", None
    return "waiting", Outcome(Status.UNFINISHED, attempts.cause) if attempts else outcome


def _describe_run(site: Site, run: str, rows: list[_Row], trainers: TrainersBest) -> RunStatus:
    ages = retention.order_exports(site, [row.export for row in rows if row.export])
    has_steps = any(position(row.source, site.sources).step for row in rows)
    latest = retention.select_latest(ages) if ages and has_steps else None
    best = retention.select_best(site, ages)
    best_number = trainers.newest.step if trainers.newest and not best else None
    steps = []
    for row in rows:
        export, number = row.export, step_number(row.source, site.sources)
        path = row.path or site.name_of(row.source)
        cause, remedy = row.outcome[1:] if row.outcome else ("", "")
        if is_damaged := bool(export and export.lost and export.loads is False):
            assert export
            cause = f"Its export has lost {some(export.lost)}."
            remedy = f"Delete {export.dest}, and the next sweep exports the checkpoint again."
        steps.append(
            StepStatus(
                name=path.removeprefix(site.name_of(run)).strip("/") or "final",
                step=number,
                state="failed" if is_damaged else row.state,
                source=row.source,
                dest=export.dest if export else None,
                metrics=export.metrics if export else row.metrics or {},
                cause=cause or ("It does not load." if export and export.loads is False else ""),
                remedy=remedy,
                latest=export is not None and export is latest,
                best=export is best if best else number is not None and number == best_number,
            )
        )
    steps.sort(key=lambda each: (each.step is None, each.step or 0, natural_key(each.name)))
    return RunStatus(site.name_of(run) or ".", run, steps)
