"""Holds an export against the output that its trainer recorded, if that applies to the job."""

from typing import Literal, Protocol

from pydantic import Field

from ckptcore.errors import SourceError, VerificationError, redact
from ckptcore.evaluation.agreement import Agreement, compare_with_reference
from ckptcore.evaluation.messages import CannotRun
from ckptcore.evaluation.reference import read_reference
from ckptcore.evaluation.runner import Runner, has_transformers
from ckptcore.evaluation.same_save import is_of_this_save
from ckptcore.evaluation.streamed import StreamedModel
from ckptcore.formats.peft.keys import is_lora
from ckptcore.formats.reference_file import find_reference
from ckptcore.job.options import Job
from ckptcore.tensors.node import Node
from ckptcore.transforms.context import Context
from ckptcore.transforms.export import Conversion
from ckptcore.workspace.plan_store import FoundReference, Frozen


class ReferenceCheck(Frozen):
    """`unchecked` means that the reference should have applied, and so comes with a warning."""

    status: Literal["matches", "not applicable", "unchecked"]
    detail: str = Field(description="A whole sentence.")
    error: float | None = None
    bound: float | None = None


def choose_reference(job: Job, conversion: Conversion, context: Context) -> FoundReference | None:
    """Find the reference of the last thing that was trained: the last adapter, or the source."""
    for checkpoint_url in (*job.lora[-1:], job.source):
        checkpoint = context.open(checkpoint_url)
        if url := find_reference(checkpoint.file, context.own_folders(checkpoint_url)):
            context.inputs.check(url)
            reason = _find_skip_reason(job, conversion, checkpoint_url)
            if not reason:
                read_reference(url)  # so that a damaged file is refused before anything is written
            return FoundReference(url=url, checkpoint_url=checkpoint_url, skip_reason=reason)
    return None


def _find_skip_reason(job: Job, conversion: Conversion, checkpoint_url: str) -> str:
    """Say why the export is not meant to give the trainer's output. `--set` is no such reason."""
    is_only_adapter = job.lora == (checkpoint_url,) and not is_lora(conversion.source.tensors)
    has_further_adapter = job.lora and not is_only_adapter
    is_edited_state = not job.target.is_pretrained and (job.include or job.exclude or job.rename)
    reasons = {
        "--no-reference was given": not job.reference,
        "an average is another model than the trainer's": job.average,
        "a diff gives another model than the trainer's": job.diff,
        "a further adapter gives another model than the trainer's": has_further_adapter,
        "a trainer's format with filtered or renamed tensors cannot be run": is_edited_state,
        "an adapter alone cannot be run": conversion.export.adapter_config is not None,
        "a model without a config cannot be run": not conversion.export.config,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def not_applicable(reason: str) -> ReferenceCheck:
    detail = f"The trainer's recorded output does not apply: {reason}."
    return ReferenceCheck(status="not applicable", detail=detail)


class Candidate(Protocol):
    """The job's side of the comparison. Nothing is opened before it is needed."""

    def open_model(self, is_trained_in_fp32: bool) -> tuple[StreamedModel, str]:
        """Return the model to compare, and the words for it in a message."""

    def list_trained_weights(self) -> list[Node]:
        """Return the tensors among which the trainer's matrices should be."""


def check_reference(url: str, runner: Runner, candidate: Candidate) -> ReferenceCheck:
    """Raise if the export's output differs from a reference that was recorded for this save."""
    reference = read_reference(url)
    recording = reference.recording
    if recording.bits == 8:
        return not_applicable("the trainer computed with quantized numbers")
    if not has_transformers():
        return _unchecked("transformers is not installed.")
    try:
        model, subject = candidate.open_model(is_trained_in_fp32=recording.bits == 32)
        agreement = compare_with_reference(runner, model, reference)
    except CannotRun as error:
        return _unchecked(error.cause)
    except (SourceError, VerificationError) as error:
        remedy = "To publish it without the comparison with its trainer, pass --no-reference."
        raise type(error)(error.cause, error.remedy or remedy) from error
    if agreement.holds:
        detail = f"{subject} matches the trainer's: {_describe(agreement)}."
        return ReferenceCheck(status="matches", detail=detail, **agreement._asdict())
    if not is_of_this_save(recording, candidate.list_trained_weights(), runner):
        return _unchecked(f"{redact(url)} is of other weights, such as those of an earlier save.")
    raise VerificationError(
        f"The export does not give the output that the trainer recorded in {url}: "
        f"{_describe(agreement)}. So its config, its base or the layout of its weights is not the "
        "trained model's.",
        "Give the config that the model was trained with, and check each --set. If the export is "
        "meant to be another model, pass --no-reference.",
    )


def _unchecked(cause: str) -> ReferenceCheck:
    detail = f"The export was not compared with the trainer's recorded output. {cause}"
    return ReferenceCheck(status="unchecked", detail=detail)


def _describe(agreement: Agreement) -> str:
    if agreement.error == float("inf"):
        return "it has another vocabulary or another head"
    return (
        f"the relative error is {agreement.error:.2g}, and rounding explains {agreement.bound:.2g}"
    )
