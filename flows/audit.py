"""The flow `audit`: reads every export back, to find damage before a user does."""

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from ckptcore.api.convert import verify_export
from ckptcore.errors import CkptError, VerificationError, some, storage_faults
from ckptflow.intake.discovery import find_exports
from ckptflow.intake.listings import Listings
from ckptflow.intake.site import Site
from ckptflow.tasks.reporting.logs import forward_logs
from ckptflow.tasks.reporting.outcome import announce_failure
from ckptflow.tasks.reporting.report import literal, post, table
from ckptflow.tasks.run_names import named_after_root


@task(task_run_name="verify {name}", cache_policy=NO_CACHE, persist_result=False)
def reverify(url: str, name: str) -> None:
    verify_export(url)


@flow(flow_run_name=named_after_root("audit", "dest_root"), persist_result=False)
def audit(site: Site) -> list[str]:
    """Verify each export under the destination root. Fails if any is damaged, after trying all."""
    forward_logs()
    with storage_faults():
        exports = find_exports(site.exports, Listings())
    names = {url: url.removeprefix(site.exports).strip("/") for url in exports}
    faults = {}
    for url, name in names.items():
        try:
            reverify(url, name)
        except CkptError as error:
            faults[name] = error.cause
            announce_failure(url, error)
    summary = f"{len(names) - len(faults)} of {len(names)} exports verified"
    worst_first = sorted(names.values(), key=lambda name: name not in faults)
    rows = ((literal(n, True), literal(faults.get(n, "verified"), True)) for n in worst_first)
    post("audit-report", summary, f"# {summary}", table(("Export", "Result"), rows))
    if faults:
        raise VerificationError(
            f"Damaged exports: {some(faults)}. {next(iter(faults.values()))}",
            "If you did not change them, delete them. The sweep exports a checkpoint again while "
            "it is there.",
        )
    return list(names.values())
