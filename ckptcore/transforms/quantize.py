"""Step 8: `--quantize` turns the linear layers that the family's file marks into fp8."""

from dataclasses import replace

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.models.names.templates import Matcher
from ckptcore.quantization import detect, fp8_dialects
from ckptcore.report import Report
from ckptcore.tensors import fp8, quantized
from ckptcore.tensors.dtypes import BY_OPTION
from ckptcore.transforms.aliases import aliases_of, kept_by


def quantize(export: Export, model: Model, options: Options) -> Export:
    if not options.quantize:
        return export
    scheme: fp8.Scheme = "block" if options.quantize == "fp8-block" else "channel"
    plain = Model(model.url, export.tensors, model.architecture)
    _refuse_unfit(plain)
    aliases = aliases_of(export, model) if options.keep_dtype else {}
    chosen = _choose(plain, scheme, kept_by(options.keep_dtype, export, aliases), export.report)
    if not chosen:
        remedy = "--quantize fp8-channel takes weights of any shape." if scheme == "block" else ""
        raise OptionError(
            f"--quantize {options.quantize} finds no weight that it can quantize.", remedy
        )
    tensors = dict(export.tensors)
    for name in chosen:
        if tensors[name].dtype not in BY_OPTION.values():
            raise OptionError(
                f"{name} is {tensors[name].dtype}, which cannot be quantized.", "Pass --dtype."
            )
        scales = name + fp8_dialects.SCALE_SUFFIX[scheme]
        tensors[name], tensors[scales] = quantized.quantize(tensors[name], scheme)
    export.report.note(f"Quantized {len(chosen)} weights to {options.quantize}")
    settings = fp8_dialects.settings(scheme, _modules_left(plain, set(chosen)))
    return replace(
        export,
        tensors=tensors,
        model_names={name: name for name in tensors},
        config={**export.config, detect.KEY: settings},
    )


def _refuse_unfit(model: Model) -> None:
    architecture = model.architecture
    if not architecture.config:
        raise OptionError("--quantize needs the model's config.json.", "Pass --assets.")
    if detect.marks(model.stored) or detect.method(architecture.config) is not None:
        raise SourceError(f"{model.url} is quantized already.", "To do it anew, add --dequantize.")
    if architecture.shapes is None:
        raise OptionError(
            f"--quantize needs to know which weights of {architecture.name or 'this model'} may "
            "be quantized and which of them a server joins. A family's file says so, and "
            f"ckptflow has none for this class of {architecture.model_type}."
        )


def _choose(model: Model, scheme: fp8.Scheme, spared: set[str], report: Report) -> list[str]:
    chosen, ragged, kept = [], [], []
    for names in _joins(model):
        sides = [side for name in names for side in model.stored[name].shape]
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
    for why, names in reasons.items():
        if names:
            report.note(
                f"Not quantized, {why}, with those that vLLM joins to them: {some(names, 3)}"
            )
    return chosen


def _joins(model: Model) -> list[list[str]]:
    """The weights that may be quantized, in the groups that a server makes one module of."""
    family = model.architecture.family
    assert family
    marked = [(name, tensor.fp8) for name, tensor in family.tensors.items() if tensor.fp8]
    bare = [(name.removeprefix(family.body), join) for name, join in marked if family.body]
    matcher = Matcher(marked + bare)
    joins: dict[tuple[str, int], list[str]] = {}
    for name, node in model.stored.items():
        if (found := matcher.match(name)) and not found.rest and len(node.shape) == 2:
            joins.setdefault((found.value, found.numbers["layer"]), []).append(name)
    return list(joins.values())


def _modules_left(model: Model, chosen: set[str]) -> list[str]:
    """The unquantized modules, by their published names for vLLM and their live ones."""
    left = {name: node for name, node in model.with_tied_copies.items() if name not in chosen}
    left |= model.architecture.pretrained.to_live(left).tensors
    left |= {name: node for name, node in model.stored.items() if name not in chosen}
    matrices = (name for name, node in left.items() if len(node.shape) > 1)
    return sorted({name.rpartition(".")[0] for name in matrices})
