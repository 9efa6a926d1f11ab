"""`ckptflow eval`: runs a checkpoint's model without exporting it."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, redact, some, storage_faults
from ckptcore.evaluation import scores
from ckptcore.evaluation.messages import CannotRun, Progress
from ckptcore.evaluation.runner import Runner
from ckptcore.evaluation.streamed import StreamedModel, open_model
from ckptcore.formats.pinning import at_commits, find_commits
from ckptcore.formats.steps import with_steps_chosen
from ckptcore.job.options import Job, Options, checkpoints_read
from ckptcore.report import Report
from ckptcore.storage import pin, urls
from ckptcore.transforms.context import Context


def evaluate(
    source: str,
    against: str | None,
    options: Mapping[str, Any],
    show_progress: Callable[[Progress], None],
) -> dict[str, Any]:
    """Return what `--json` prints. The `options` say what the model of `source` is."""
    with storage_faults():
        # A job checks the options and picks the steps. Nothing is written to its destination.
        ends = {"source": source, "dest": source}
        job = with_steps_chosen(Job.parse({**options, **ends}, "the flags").absolute())
        job = at_commits(job, find_commits(job))
        context, other_url = Context(job), against and pin(urls.as_source(against))
        model = open_model(job.source, context)
        other_context = Context(Options(assets=job.assets))
        other = _open_other(other_url, other_context) if other_url else None
        remote = any(map(urls.protocol, (*checkpoints_read(job), other_url or "")))
        with WorkerPool(job.workers, job.memory, remote) as pool:
            evaluation = scores.evaluate(Runner(pool, job.device, show_progress), model, other, job)
    report = context.report
    report.extend(Report(warnings=other_context.report.warnings))
    if unused := evaluation.scores.unused:
        report.warn(
            f"transformers has no place for {some(unused)}, and ran the model without them."
        )
    return {
        "source": redact(job.source),
        "against": other_url and redact(other_url),
        **evaluation.public(),
        "warnings": list(map(str, report.warnings)),
    }


def _open_other(url: str, context: Context) -> StreamedModel:
    try:
        return open_model(url, context)
    except CannotRun as error:
        remedy = "The options describe SOURCE, so give the adapter there, with --base."
        raise OptionError(error.cause, remedy) from error
