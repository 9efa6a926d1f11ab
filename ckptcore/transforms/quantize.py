"""--quantize: the linear layers that the family's file marks become fp8, with their scales."""

from dataclasses import replace
from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.job.options import Job
from ckptcore.models.model import Model
from ckptcore.models.names.templates import Matcher
from ckptcore.quantization import detect, fp8_dialects
from ckptcore.tensors import fp8
from ckptcore.tensors.dtypes import BY_OPTION
from ckptcore.tensors.quantized import quantize
from ckptcore.transforms.cast import spared_by
from ckptcore.transforms.opening import as_model


class _Choice(NamedTuple):
    chosen: list[str]
    notes: list[str]


def quantized(export: Checkpoint, job: Job) -> Checkpoint:
    """`export` has its final names."""
    scheme: fp8.Scheme = "block" if job.quantize == "fp8-block" else "channel"
    model = as_model(export)
    _refuse_unfit(model)
    chosen, notes = _choose(model, scheme, spared_by(job.keep_dtype, model))
    tensors = dict(export.tensors)
    for name in chosen:
        if tensors[name].dtype not in BY_OPTION.values():
            raise OptionError(f"{name} is {tensors[name].dtype}. To quantize it, pass --dtype.")
        scales = name + fp8_dialects.SCALE_SUFFIX[scheme]
        tensors[name], tensors[scales] = quantize(tensors[name], scheme)
    settings = fp8_dialects.settings(scheme, _modules_left(model, set(chosen)))
    hint = " --quantize fp8-channel takes weights of any shape." if scheme == "block" else ""
    return replace(
        export,
        tensors=tensors,
        config={**model.architecture.config, detect.KEY: settings},
        notes=[*export.notes, f"Quantized {len(chosen)} weights to {job.quantize}", *notes],
        warnings=[*export.warnings, *([] if chosen else [f"No weight was quantized.{hint}"])],
    )


def _refuse_unfit(model: Model) -> None:
    architecture = model.architecture
    if not architecture.config:
        raise OptionError("--quantize needs the model's config.json: pass --assets.")
    if detect.marks(model.tensors) or detect.method(architecture.config) is not None:
        raise SourceError(f"{model.url} is quantized already. To do it anew, add --dequantize.")
    if architecture.shapes is None:
        raise OptionError(
            f"--quantize needs to know which weights of {architecture.name or 'this model'} may "
            "be quantized and which of them a server joins. A family's file says so, and "
            f"ckptflow has none for this class of {architecture.model_type}."
        )


def _choose(model: Model, scheme: fp8.Scheme, spared: set[str]) -> _Choice:
    chosen, ragged, kept = [], [], []
    for names in _joins(model):
        sides = [side for name in names for side in model.tensors[name].shape]
        if spared.intersection(names):
            kept += names
        elif scheme == "block" and any(side % fp8.BLOCK for side in sides):
            ragged += names
        else:
            chosen += names
    reasons = {
        "by --keep-dtype": kept,
        f"as no whole number of {fp8.BLOCK} x {fp8.BLOCK} blocks": ragged,
    }
    notes = [
        f"Not quantized, {why}, with those that vLLM joins to them: {some(names, 3)}"
        for why, names in reasons.items()
        if names
    ]
    return _Choice(chosen, notes)


def _joins(model: Model) -> list[list[str]]:
    """The weights that may be quantized, in the groups that a server makes one module of."""
    family = model.architecture.family
    assert family
    marked = [(name, tensor.fp8) for name, tensor in family.tensors.items() if tensor.fp8]
    bare = [(name.removeprefix(family.body), join) for name, join in marked if family.body]
    matcher = Matcher(marked + bare)
    joins: dict[tuple[str, int], list[str]] = {}
    for name, node in model.tensors.items():
        if (found := matcher.match(name)) and not found.rest and len(node.shape) == 2:
            joins.setdefault((found.value, found.numbers["layer"]), []).append(name)
    return list(joins.values())


def _modules_left(model: Model, chosen: set[str]) -> list[str]:
    """vLLM knows them by their published names, and transformers by their live ones."""
    left = {name: node for name, node in model.filled(model.tensors).items() if name not in chosen}
    left |= model.architecture.pretrained.to_live(
        replace(model, tensors=left).published.tensors
    ).tensors
    matrices = (name for name, node in left.items() if len(node.shape) > 1)
    return sorted({name.rpartition(".")[0] for name in matrices})
