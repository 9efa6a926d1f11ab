"""The flow `sweep`: converts the finished checkpoints that no event has brought."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import cast

from prefect import flow, get_run_logger, tags
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.states import Completed

from ckptcore.errors import BusyError, CkptError, storage_faults
from ckptcore.stages.result import Result
from ckptcore.text import one_line
from ckptflow.client.labels import TAG
from ckptflow.flows.convert import export_for_site, thread_runner
from ckptflow.intake.decisions import Outcome, Status
from ckptflow.intake.orders import Order
from ckptflow.intake.runs import title
from ckptflow.intake.site import Site
from ckptflow.intake.status import describe_runs
from ckptflow.intake.sweep import Host, Sweep
from ckptflow.tasks.cancellation import is_cancelled
from ckptflow.tasks.event_runs import event_reader
from ckptflow.tasks.reporting.logs import forward_logs
from ckptflow.tasks.reporting.outbox import Outbox
from ckptflow.tasks.reporting.outcome import completed, failures_announced
from ckptflow.tasks.reporting.report import literal, post, table
from ckptflow.tasks.reporting.training_runs import show_runs
from ckptflow.tasks.run_names import named_after_root

# The first status that occurs names the sweep's state.
_STATES = {
    Status.FAILED: "CompletedWithFailures",
    Status.GIVEN_UP: "CompletedWithFailures",
    Status.STALE: "Stale",
}
_NO_NEWS = (Status.EXPORTED, Status.TOO_OLD)
_TAKEN = "Another run has begun to export this checkpoint."


@flow(flow_run_name=named_after_root("sweep", "source_root"), persist_result=False)
def sweep(site: Site) -> dict[str, str]:
    """Convert each finished checkpoint under the source root that has no export."""
    forward_logs()
    host = Host(event_reader(site), partial(_export, site), partial(_report_error, site))
    with storage_faults():
        Outbox.of_site(site).deliver_all()
        outcomes, observation = Sweep(site, host).run()
    _report(outcomes)
    show_runs(describe_runs(site, observation))
    texts = {name: str(outcome) for name, outcome in outcomes.items()}
    statuses = {outcome.status for outcome in outcomes.values()}
    name = next((name for status, name in _STATES.items() if status in statuses), "Completed")
    return cast(dict[str, str], Completed(name=name, message=_summary(outcomes), data=texts))


def _export(site: Site, order: Order) -> None:
    if is_cancelled():
        raise Abort("The sweep was cancelled.")
    with tags(TAG):
        if _export_flow(site, order.source, order) is None:
            raise BusyError(_TAKEN)


def _report_error(site: Site, source: str, error: CkptError) -> None:
    with tags(TAG):
        _failing_flow(site, source, error.cause, error.remedy, error.exit_code, return_state=True)


def _run_name() -> str:
    given = flow_run.parameters
    return f"convert {title(given['source'], given['site'].sources)}"


@flow(name="convert", flow_run_name=_run_name, task_runner=thread_runner(), persist_result=False)
def _export_flow(site: Site, source: str, order: Order) -> Result | None:
    """Export one checkpoint that a sweep has found. Losing it to an event's run is no failure."""
    with failures_announced(source), suppress(BusyError):
        return completed(export_for_site(order, site))
    return cast(None, Completed(name="Skipped", message=_TAKEN))


@flow(name="convert", flow_run_name=_run_name, persist_result=False)
def _failing_flow(site: Site, source: str, cause: str, remedy: str, exit_code: int) -> None:
    """Show as a failed run that a checkpoint has no job, for want of valid options for instance."""
    error = CkptError(cause, remedy)
    error.exit_code = exit_code
    with failures_announced(source):
        raise error


def _summary(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    parts = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    noun = "checkpoint" if len(outcomes) == 1 else "checkpoints"
    return f"{len(outcomes)} {noun}: {parts}" if outcomes else "No checkpoints"


def _report(outcomes: dict[str, Outcome]) -> None:
    worst_first = sorted(outcomes.items(), key=lambda item: list(Status).index(item[1].status))
    news = [(name, outcome) for name, outcome in worst_first if outcome.status not in _NO_NEWS]
    for name, outcome in news:
        has_own_run = outcome.status in (Status.FAILED, Status.GIVEN_UP)  # which logged the cause
        get_run_logger().info("%s: %s", one_line(name), outcome.status if has_own_run else outcome)
    rows = ((literal(name, True), literal(outcome, True)) for name, outcome in news)
    summary = _summary(outcomes)
    post("sweep-report", summary, f"### {summary}", table(("Checkpoint", "Outcome"), rows))
