"""Step 8: `--quantize` quantizes the linear layers that the family's file marks."""

from dataclasses import replace

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.models.names.templates import Matcher
from ckptcore.quantization import detect, registry
from ckptcore.quantization.scheme import Recipe
from ckptcore.report import Report
from ckptcore.tensors.dtypes import BY_OPTION
from ckptcore.transforms.aliases import aliases_of, kept_by


def quantize(export: Export, model: Model, options: Options) -> Export:
    if not options.quantize:
        return export
    recipe = registry.recipes()[options.quantize]
    plain = Model(model.url, export.tensors, model.architecture)
    _refuse_unfit(plain)
    aliases = aliases_of(export, model) if options.keep_dtype else {}
    spared = kept_by(options.keep_dtype, export, aliases)
    chosen = _choose_weights(plain, recipe, spared, export.report)
    if not chosen:
        raise OptionError(
            f"--quantize {options.quantize} finds no weight that it can quantize.",
            _suggest_recipe(recipe),
        )
    tensors = dict(export.tensors)
    for name in chosen:
        if tensors[name].dtype not in BY_OPTION.values():
            raise OptionError(
                f"{name} is {tensors[name].dtype}, which cannot be quantized.", "Pass --dtype."
            )
        replacements = recipe.quantize(name, tensors[name])
        if name not in replacements:
            del tensors[name]
        tensors |= replacements
    export.report.note(f"Quantized {len(chosen)} weights to {options.quantize}")
    settings = recipe.settings(_unquantized_modules(plain, set(chosen)))
    return replace(
        export,
        tensors=tensors,
        model_names={name: name for name in tensors},
        config={**export.config, detect.KEY: settings},
    )


def _suggest_recipe(failed: Recipe) -> str:
    others = [name for name, recipe in registry.recipes().items() if recipe.block == (1, 1)]
    is_helped = others and failed.block != (1, 1)
    return f"--quantize {others[0]} takes weights of any shape." if is_helped else ""


def _refuse_unfit(model: Model) -> None:
    architecture = model.architecture
    if not architecture.config:
        raise OptionError("--quantize needs the model's config.json.", "Pass --assets.")
    if detect.marks(model.stored) or detect.method(architecture.config) is not None:
        raise SourceError(f"{model.url} is quantized already.", "To do it anew, add --dequantize.")
    if architecture.shapes is None:
        raise OptionError(
            f"--quantize needs to know which weights of {architecture.name or 'this model'} may "
            "be quantized and which of them an engine fuses. A family's file says so, and "
            f"ckptflow has none for this class of {architecture.model_type}.",
            "Export the model without --quantize, and quantize that export with llm-compressor.",
        )


def _choose_weights(model: Model, recipe: Recipe, spared: set[str], report: Report) -> list[str]:
    """The weights to quantize. If one weight of a fused group stays plain, the group does."""
    chosen, ragged, kept = [], [], []
    height, width = recipe.block
    for names in _fused_groups(model):
        shapes = [model.stored[name].shape for name in names]
        if spared.intersection(names):
            kept += names
        elif any(rows % height or columns % width for rows, columns in shapes):
            ragged += names
        else:
            chosen += names
    reasons = {
        "because of --keep-dtype": kept,
        f"because they are no whole number of {height} x {width} blocks": ragged,
    }
    for why, names in reasons.items():
        if names:
            report.note(
                f"Not quantized, {why}, or vLLM fuses them with such a weight: {some(names, 3)}"
            )
    return chosen


def _fused_groups(model: Model) -> list[list[str]]:
    """The weights that may be quantized, in the groups that an engine fuses into one module."""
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


def _unquantized_modules(model: Model, chosen: set[str]) -> list[str]:
    """The unquantized modules, by their published names for vLLM and their live ones."""
    left = {name: node for name, node in model.with_tied_copies.items() if name not in chosen}
    left |= model.architecture.pretrained.to_live(left).tensors
    left |= {name: node for name, node in model.stored.items() if name not in chosen}
    matrices = (name for name, node in left.items() if len(node.shape) > 1)
    return sorted({name.rpartition(".")[0] for name in matrices})
