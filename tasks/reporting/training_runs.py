"""One artifact for each training run: its steps, and a plot of its metrics over them."""

import logging
import re
from collections import Counter

import httpx
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactCollectionFilter
from prefect.exceptions import ObjectNotFound

from ckptcore.errors import CkptError, redact, storage_faults
from ckptflow.intake.observation import Observer
from ckptflow.intake.records import digest
from ckptflow.intake.site import Site
from ckptflow.intake.status import RunStatus, StepStatus, describe_runs
from ckptflow.tasks.reporting.metrics_plot import plot_metrics
from ckptflow.tasks.reporting.report import image, literal, table

log = logging.getLogger(__name__)

_KEYS_AT_ONCE = 100
_MAX_METRICS = 6


def show_run_of(site: Site, source: str) -> None:
    """Bring the artifact of this checkpoint's run up to date. A failure is only a warning."""
    try:
        with storage_faults():
            cache = site.cache()
            observer = Observer(site, cache)
            run = observer.run_of(source)
            runs = describe_runs(site, observer.observe_run(run))
            cache.save(drop_unused=False)
    except CkptError as error:
        log.warning(f"The artifact of the training run is not up to date: {error}")
        return
    show_runs([each for each in runs if each.folder == run])


def show_runs(runs: list[RunStatus]) -> None:
    """Create or update the artifact of each run. A failure is only a warning."""
    try:
        for start in range(0, len(runs), _KEYS_AT_ONCE):
            _write_artifacts({_key(run): run for run in runs[start : start + _KEYS_AT_ONCE]})
    except (httpx.HTTPError, ObjectNotFound) as error:
        log.warning(f"The artifacts of the training runs are not up to date: {error!r}")


def _write_artifacts(runs: dict[str, RunStatus]) -> None:
    wanted = ArtifactCollectionFilter.model_validate({"key": {"any_": list(runs)}})
    with get_client(sync_client=True) as client:
        existing = {each.key: each for each in client.read_latest_artifacts(artifact_filter=wanted)}
        for key, run in runs.items():
            data, description = _markdown(run), f"{literal(run.name)}: {_count_states(run)}"
            if key not in existing:
                # It belongs to no flow run, so that it outlasts each of them.
                client.create_artifact(
                    ArtifactCreate(key=key, type="markdown", data=data, description=description)
                )
            elif existing[key].data != data:
                update = ArtifactUpdate(data=data, description=description)
                client.update_artifact(existing[key].latest_id, update)


def _key(run: RunStatus) -> str:
    """Make the artifact's key. Prefect allows only lower-case letters, digits and dashes."""
    words = re.findall("[a-z0-9]+", run.name.lower()[-60:])
    return "-".join(["run", *words, digest(redact(run.folder))[:6]])


def _count_states(run: RunStatus) -> str:
    counts = Counter(step.state for step in run.steps)
    return ", ".join(f"{count} {state}" for state, count in counts.most_common())


def _markdown(run: RunStatus) -> str:
    newest_first = run.steps[::-1]
    metrics = list(dict.fromkeys(name for step in newest_first for name in step.metrics))
    metrics = metrics[:_MAX_METRICS]
    marked = [f"Latest: {literal(step.name)}." for step in run.steps if step.latest]
    marked += [f"Best: {literal(step.name)}." for step in run.steps if step.best]
    plot = plot_metrics(run.steps, metrics)
    header = ("Step", "State", *(literal(name, True) for name in metrics), "Note")
    return "\n\n".join(
        [
            f"## Training run {literal(run.name)}",
            " ".join([f"{_count_states(run)}.", *marked]),
            *([image("Metrics over steps", plot)] if plot else []),
            table(header, (_row(run, step, metrics) for step in newest_first)),
        ]
    )


def _row(run: RunStatus, step: StepStatus, metrics: list[str]) -> list[str]:
    marks = [f"**{mark}**" for mark, has in (("latest", step.latest), ("best", step.best)) if has]
    values = [f"{step.metrics[name]:.5g}" if name in step.metrics else "" for name in metrics]
    detail = step.cause or (step.dest if run.is_named_otherwise(step) else None)
    state = ", ".join([step.state, *marks])
    return [literal(step.name, True), state, *values, literal(detail, True) if detail else ""]
