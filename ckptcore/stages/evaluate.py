"""evaluate: run the verified export, and hold its output against the reference and the bounds."""

import logging
from functools import cached_property

from pydantic import Field
from xxhash import xxh3_64_hexdigest

from ckptcore.containers import manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, VerificationError, some
from ckptcore.evaluation import scores
from ckptcore.evaluation.agreement import compare_with_logits
from ckptcore.evaluation.messages import CannotRun, Progress, TakesNoText
from ckptcore.evaluation.runner import Runner, require_transformers
from ckptcore.evaluation.streamed import (
    StreamedModel,
    has_tokenizer,
    open_export,
    open_model,
    open_unrounded,
)
from ckptcore.formats.export import Export
from ckptcore.job.options import Job
from ckptcore.report import Message
from ckptcore.stages.reference import ReferenceCheck, check_reference, not_applicable
from ckptcore.stages.verify import locate_files
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.node import Node
from ckptcore.transforms.context import Context
from ckptcore.workspace.plan_store import Frozen, Workspace
from ckptcore.workspace.run import pool_for
from ckptcore.workspace.staged_manifest import write_manifest

log = logging.getLogger(__name__)


class ModelRun(Frozen):
    """What running the export has shown."""

    is_scored: bool = Field(False, description="Whether the export itself has been run on a text.")
    metrics: dict[str, float] = Field({})
    reference: ReferenceCheck | None = None
    warnings: list[Message] = Field([])


def check_options(job: Job, export: Export, inputs: Inputs) -> None:
    """Refuse, before anything is written, a job whose export could not be run as it asks."""
    if not job.runs_model:
        return
    require_transformers()
    if not export.config:
        raise OptionError("Running the model needs a config.json.", "Pass --assets.")
    if job.text or job.max_loss is not None:
        flag = "--text" if job.text else "--max-loss"
        scores.require_tokenizer(has_tokenizer(export.side_files), flag)
    if job.text:
        scores.read_text(job.text, inputs)
    if job.reference_logits:
        inputs.check(job.reference_logits)


def evaluate(workspace: Workspace, is_published: bool) -> ModelRun:
    with pool_for(workspace) as pool:
        stage = _Stage(workspace, is_published, pool)
        run = stage.run()
        if not is_published:
            staged = _with_results(stage.manifest, run, workspace.plan().pinned_job)
            write_manifest(workspace, manifest.dump(staged), pool)
    if run.reference and run.reference.status != "unchecked":
        log.info(run.reference.detail)
    for warning in run.warnings:
        log.warning(warning)
    return run


def _with_results(staged: manifest.Manifest, run: ModelRun, job: Job) -> manifest.Manifest:
    staged["model"]["warnings"] += map(str, run.warnings)
    if staged["job"]["verify"] == "model" and not run.is_scored:
        staged["job"]["verify"] = "reload"
    if run.metrics:
        staged["metrics"] = run.metrics
    if job.text:  # so that retention compares no losses on different texts
        content = scores.read_text(job.text, Inputs(job.within))
        staged["text"] = xxh3_64_hexdigest(f"{job.window} {content}".encode())
    if run.reference:
        staged["reference"] = run.reference.model_dump()
    return staged


class _Stage:
    """Opens each model once, and only if it is needed."""

    def __init__(self, workspace: Workspace, is_published: bool, pool: WorkerPool) -> None:
        self._workspace, self._is_published, self._pool = workspace, is_published, pool
        self._plan = workspace.plan()
        self._job = self._plan.pinned_job
        self._folder = workspace.dest if is_published else workspace.export
        self._runner = Runner(pool, self._job.device, self._show_progress)
        self._context = Context(self._job, Inputs(self._job.within))
        self.manifest = manifest.require(self._folder)

    def run(self) -> ModelRun:
        if earlier := self._reuse_earlier_match():
            return earlier
        reference = self._check_reference()
        status = reference and reference.status
        run = ModelRun(reference=reference)
        if reference and status == "unchecked":
            run.warnings.append(Message(reference.detail))
        if self._job.runs_model or (self._job.quantize and status == "matches"):
            try:
                return run.model_copy(update={"is_scored": True, "metrics": self._score()})
            except CannotRun as error:
                if self._needs_score(error):
                    raise
                run.warnings.append(Message(f"The export was not run. {error.cause}"))
        return run

    def _reuse_earlier_match(self) -> ModelRun | None:
        """An export that is published already need not be compared with its reference again."""
        recorded = self.manifest.get("reference")
        if not recorded or recorded["status"] != "matches" or self._job.runs_model:
            return None
        metrics = self.manifest.get("metrics", {})
        return ModelRun(metrics=metrics, reference=ReferenceCheck(**recorded))

    def _needs_score(self, error: CannotRun) -> bool:
        """`--verify model` alone lets a model pass, with a warning, if it takes no text."""
        job = self._job
        if job.text or job.reference_logits or job.has_bound:
            return True
        return job.runs_model and not isinstance(error, TakesNoText)

    @cached_property
    def _export(self) -> StreamedModel:
        url_of = None if self._is_published else self._workspace.url
        return open_export(self._folder, locate_files(self._folder, self.manifest, url_of))

    @cached_property
    def _exact(self) -> StreamedModel:
        return open_model(self._job.source, self._context)

    @property
    def _loads(self) -> bool:
        return "model" not in self.manifest or self.manifest["model"]["loads"] is not False

    def _check_reference(self) -> ReferenceCheck | None:
        if (found := self._plan.reference) is None:
            return None
        if found.skip_reason or not self._loads:
            return not_applicable(found.skip_reason or "the export is no whole model that loads")
        return check_reference(found.url, self._runner, self)

    def open_model(self, is_trained_in_fp32: bool) -> tuple[StreamedModel, str]:
        job = self._job
        if not job.target.is_pretrained:  # which transformers cannot load
            try:
                return self._exact, "The source's output"
            except OptionError as error:  # such as a training state with two models
                raise CannotRun(error.cause) from error
        # Before the cast, an fp32 trainer's model can be held to a far tighter bound.
        if job.quantize or (job.dtype and is_trained_in_fp32):
            return open_unrounded(job.source, self._context), "Before rounding, the output"
        return self._export, "The output"

    def list_trained_weights(self) -> list[Node]:
        assert self._plan.reference
        if (url := self._plan.reference.checkpoint_url) != self._job.source:
            return list(self._context.open(url).tensors.values())
        return [*self._exact.selected.values(), *self._exact.live.values()]

    def _score(self) -> dict[str, float]:
        job = self._job
        if not self._loads:
            cause = " ".join(self.manifest["model"]["warnings"])
            raise VerificationError(f"The export does not load, so it cannot be run. {cause}")
        against = self._exact if job.max_kl is not None or job.quantize else None
        evaluation = scores.evaluate(self._runner, self._export, against, job)
        if job.verify == "model" and (unused := evaluation.scores.unused):
            raise VerificationError(
                f"transformers has no place for {some(unused)}, and would load the model without "
                "them."
            )
        if job.reference_logits:
            gap = compare_with_logits(self._runner, self._export, job.reference_logits)
            log.info(f"Verified: the logits are within {gap:.1g} of the reference")
        _hold_against_bound(evaluation, "loss", job.max_loss)
        _hold_against_bound(evaluation, "kl", job.max_kl)
        log.info(f"Verified: transformers runs the export as {evaluation.scores.class_name}")
        return evaluation.metrics

    def _show_progress(self, progress: Progress) -> None:
        self._pool.done = int(progress.share * self._plan.summary.size)


def _hold_against_bound(evaluation: scores.Evaluation, metric: str, bound: float | None) -> None:
    if bound is None:
        return
    what = {"loss": "loss", "kl": "KL divergence from the exact model"}[metric]
    if (value := evaluation.metrics.get(metric)) is None:
        raise CannotRun(
            f"This {evaluation.scores.class_name} has no {what}, so --max-{metric} cannot hold."
        )
    if not value <= bound:
        first = evaluation.first_difference
        where = f" They first differ at {first.part}." if first and metric == "kl" else ""
        raise VerificationError(
            f"The export's {what} is {value:.4g}, and --max-{metric} allows {bound:g}.{where}"
        )
