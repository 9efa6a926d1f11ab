"""Chooses the weights and their recipes, and puts codes and scales in the weights' place."""

from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.job.schemes import LIKE_BASE
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.config.restate import DTYPE_KEYS, with_dtype
from ckptcore.models.model import Model
from ckptcore.quantization import detect, registry
from ckptcore.quantization.scheme import Recipe, Stored
from ckptcore.report import Report
from ckptcore.tensors import quantized
from ckptcore.tensors.dtypes import BF16, BY_OPTION
from ckptcore.transforms.aliases import aliases_of, kept_by
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.quantize.base import find_quantized_base
from ckptcore.transforms.quantize.like_base import like_base
from ckptcore.transforms.quantize.modules import Choice, linear_groups, unquantized_modules
from ckptcore.transforms.quantize.rounding import prepare_matrices


def quantize(export: Export, model: Model, source: Input, context: Context) -> Export:
    options = context.options
    if not options.quantize:
        return export
    plain = Model(model.url, export.tensors, model.architecture)
    _refuse_unfit(plain)
    aliases = aliases_of(export, model) if options.keep_dtype else {}
    spared, base = (
        kept_by(options.keep_dtype, export, aliases),
        find_quantized_base(source, context),
    )
    if options.quantize == LIKE_BASE:
        choice = like_base(plain, base, spared, export.report)
    else:
        choice = _choose(plain, options, spared, export.report)
    for name in choice.recipes:
        if (dtype := plain.stored[name].dtype) not in BY_OPTION.values():
            raise OptionError(f"{name} is {dtype}, which cannot be quantized.", "Pass --dtype.")
    matrices = prepare_matrices(plain, choice.recipes, base, options, export.report)
    tensors: Stored = {}
    for name, node in export.tensors.items():
        if recipe := choice.recipes.get(name):
            parts = quantized.quantize(matrices[name], recipe.encoding, recipe.words)
            tensors |= recipe.name_parts(name, recipe.oriented(node).shape, parts)
        else:
            tensors[name] = node
    export.report.note(f"Quantized {len(choice.recipes)} weights {choice.description}")
    tensors |= choice.carried
    config = {**_config_beside(export, choice, options), detect.KEY: choice.settings}
    _warn_unless_transformers_runs(choice, config, export.report)
    return replace(export, tensors=tensors, model_names={n: n for n in tensors}, config=config)


def _config_beside(export: Export, choice: Choice, options: Options) -> Config:
    """Dequantized weights are bf16, which must not become the dtype of an fp16 base's model."""
    if options.quantize != LIKE_BASE or set_keys(options.set).intersection(DTYPE_KEYS):
        return export.config
    plain = (node for name, node in export.tensors.items() if name not in choice.recipes)
    return with_dtype(export.config, plain)


def _warn_unless_transformers_runs(choice: Choice, config: Config, report: Report) -> None:
    experts = (recipe for name, recipe in choice.recipes.items() if ".experts." in name)
    if fault := next(filter(None, (recipe.misread_experts for recipe in experts)), None):
        report.warn(
            f"transformers 5.27 {fault} experts in this scheme, whoever wrote them.",
            "Serve this export with vLLM, or choose int4 or mxfp4, which both load.",
        )
    dtype = config.get("dtype")
    if dtype != BF16.name and any(recipe.needs_bf16 for recipe in choice.recipes.values()):
        report.warn(
            f"transformers runs this scheme only in bfloat16, and the model is {dtype}.",
            "Pass --dtype bf16, or load the export with dtype=torch.bfloat16.",
        )


def _refuse_unfit(model: Model) -> None:
    config = model.architecture.config
    if not config:
        raise OptionError("--quantize needs the model's config.json.", "Pass --assets.")
    if detect.marks(model.stored) or detect.method(config) is not None:
        raise SourceError(f"{model.url} is quantized already.", "To do it anew, add --dequantize.")


def _choose(model: Model, options: Options, spared: set[str], report: Report) -> Choice:
    """If one weight of a fused group stays plain, the whole group does."""
    groups, recipe = linear_groups(model), _recipe_of(model, options)
    chosen, stacked, ragged, kept = [], [], [], []
    for names in groups:
        shapes = [model.stored[name].shape for name in names]
        if spared.intersection(names):
            kept += names
        elif any(len(shape) not in recipe.dims for shape in shapes):
            stacked += names if len(shapes[0]) == 3 else []
        elif not all(map(recipe.fits, shapes)):
            ragged += names
        else:
            chosen += names
    if not chosen:
        remedy = "--quantize fp8-channel takes weights of any shape." if ragged else ""
        raise OptionError(
            f"--quantize {options.quantize} finds no weight that it can quantize.", remedy
        )
    block = " x ".join(map(str, recipe.encoding.block))
    reasons = {"of --keep-dtype": kept, f"they are no whole number of {block} blocks": ragged}
    for why, names in reasons.items():
        if names:
            report.note(
                f"Not quantized, because {why}, or vLLM fuses them with such a weight: "
                f"{some(names, 3)}"
            )
    if stacked:
        _warn_of_stacked_experts(model, stacked, options, report)
    settings: dict[str, Any] = recipe.settings(recipe.encoding, unquantized_modules(model, chosen))
    return Choice(dict.fromkeys(chosen, recipe), settings, f"to {options.quantize}", {})


def _recipe_of(model: Model, options: Options) -> Recipe:
    family, name = model.architecture.family, str(options.quantize)
    recipe = registry.recipes()[family.own_recipes.get(name, name) if family else name]
    if recipe.transposes and not (family and family.own_recipes):
        raise OptionError(f"--quantize {name} is for gpt-oss alone.", "Pass --quantize mxfp4.")
    if not options.group_size:
        return recipe
    return replace(recipe, encoding=recipe.encoding._replace(block=(1, options.group_size)))


def _warn_of_stacked_experts(
    model: Model, names: list[str], options: Options, report: Report
) -> None:
    family = model.architecture.family
    able = next(iter(family.own_recipes if family else ()), None)
    report.warn(
        f"The stacked experts stay unquantized, because transformers cannot load them in "
        f"{options.quantize}: {some(names, 2)}.",
        f"--quantize {able} quantizes them." if able else "",
    )
