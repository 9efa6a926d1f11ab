"""What an export is said to be, for the check of its names and shapes against its config."""

from dataclasses import replace
from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import SourceError, some
from ckptcore.formats import detection
from ckptcore.job.options import Job
from ckptcore.models.check.judge import CheckRequest, CheckResult, Shapes, compare, judge
from ckptcore.models.hf_config import is_of_diffusers
from ckptcore.models.model import Model
from ckptcore.models.names.naming import namings
from ckptcore.models.names.wrappers import Prefix
from ckptcore.quantization import detect
from ckptcore.storage import urls
from ckptcore.tensors.node import Tensors
from ckptcore.tensors.stored import files_of
from ckptcore.transforms.names import keeps_its_names, live_would_differ


class Checked(NamedTuple):
    """A verdict, or else a claim that only transformers can judge."""

    verdict: CheckResult = CheckResult()
    claim: CheckRequest | None = None


def about_placeholders(model: Checkpoint) -> list[str]:
    """ZeRO-3 leaves empty tensors where a model was saved without being gathered.

    They are refused if it is known to be a model, and otherwise warned of.
    """
    empty = [n for n, node in model.tensors.items() if node.shape == (0,) and n.endswith("weight")]
    if not empty:
        return []
    inner = [name for name in model.unread if detection.is_inner_folder(name)]
    whole = some(urls.join(model.url, name) for name in inner) or "the global_stepN folder"
    message = (
        f"{some(empty, 3)} in {model.url} are empty, as ZeRO-3's placeholders are when a model is "
        f"saved without gathering it. The weights are then in {whole}: give that as the source."
    )
    if model.config or inner:
        raise SourceError(message)
    return [message]


def checked(model: Model, source: Checkpoint, written: Tensors, job: Job) -> Checked:
    """`model` is `source` before any filter or rename. Raises if its family's file refuses it."""
    architecture = model.architecture
    is_lenient = job.select == "all" or (keeps_its_names(model, job) and not source.args)
    if not (architecture.name or architecture.family):
        return Checked(CheckResult(loads=_without_class(model, job), warnings=_why_not(model, job)))
    if not is_lenient:
        has_file = any(name in source.assets for name in detect.FILES)
        detect.check(architecture.config, has_file, model.tensors, model.url)
    result = _as_its_loader_sees(model, written, job)
    # A family's file has the experts apart, as quantized ones cannot be taken.
    by_file = architecture.shapes is not None and not detect.among(
        model.published.failed, model.tensors
    )
    before, after = (
        _shapes(each.weights((each.published if by_file else each.as_saved).tensors))
        for each in (model, result)
    )
    claim = CheckRequest(
        url=model.url,
        config=dict(architecture.config),
        class_name=architecture.name or str(architecture.model_type),
        whole=before,
        written=after if by_file else _if_other(_shapes(written), before),
        is_lenient=is_lenient,
        is_custom=architecture.is_custom and not architecture.family,
        is_part=bool(job.include),
        is_renamed=bool(job.rename),
        loader_fits=_loader_fits(result, written, job),
        needs_all=job.naming == "live",
        unscaled=detect.parted_from_scales(model.tensors, written)
        if job.include or job.exclude
        else [],
    )
    if not by_file:
        return Checked(claim=claim)
    whole, left = compare(architecture, before), compare(architecture, after)
    if result.naming:  # the way back from a trainer's names takes added tokens for padding
        left.misshapen.update({n: pair for n, pair in whole.misshapen.items() if n in after.shapes})
    nodes = model.published.tensors
    files = {
        name: some(files_of(nodes[name]), 3) for name in list(whole.misshapen)[:1] if name in nodes
    }
    return Checked(judge(claim, "family", whole, left, files))


def _without_class(model: Model, job: Job) -> bool | None:
    return False if job.target.is_pretrained and not model.architecture.config else None


def _why_not(model: Model, job: Job) -> list[str]:
    if is_of_diffusers(model.architecture.config):
        return ["This is a model of diffusers, whose names and shapes are not checked."]
    if model.architecture.config:
        return ["config.json names no class that is known, so names and shapes are unchecked."]
    if not job.target.is_pretrained:
        return []
    return [
        "No config.json was found beside the checkpoint, so from_pretrained cannot load the "
        "export yet and its shapes are unchecked. Pass --assets with a folder that has one."
    ]


def _as_its_loader_sees(model: Model, written: Tensors, job: Job) -> Model:
    """`from_pretrained` adds or drops the body's prefix, but no wrapper's."""
    if naming := namings().get(job.naming):
        return replace(model, tensors=written, naming=naming, prefix=Prefix())
    prefix, base = model.architecture.prefix_in(written), f"{model.architecture.entry.base}."
    is_bodys = (prefix.strip, prefix.add) in (("", base), (base, ""))
    return replace(model, tensors=written, naming=None, prefix=prefix if is_bodys else Prefix())


def _shapes(tensors: Tensors) -> Shapes:
    shapes, packed = detect.plain_shapes(tensors)
    return Shapes.model_construct(shapes=shapes, packed=packed)


def _if_other(shapes: Shapes, other: Shapes) -> Shapes | None:
    return None if shapes == other else shapes


def _loader_fits(result: Model, written: Tensors, job: Job) -> bool | None:
    """Whether the target's usual loaders take these names, given that they are the model's."""
    if job.target.is_pretrained:
        # `from_pretrained` would rearrange these once more.
        twice = set(result.as_saved.rearranged) & result.as_saved.tensors.keys()
        return result.naming is None and not twice
    if job.target.names in namings():
        return job.naming == job.target.names
    return None if result.naming is None and live_would_differ(result, written) else True
