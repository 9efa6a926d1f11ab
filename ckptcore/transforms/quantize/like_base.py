"""`--quantize like-base`: the scheme, the settings and the quantized modules of the base."""

from dataclasses import replace

from ckptcore.errors import OptionError, some
from ckptcore.models.model import Model
from ckptcore.quantization import detect, registry
from ckptcore.quantization.scheme import Likeness, Recipe, UnknownVariant
from ckptcore.report import Report
from ckptcore.tensors.dequantized import is_dequantized
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.quantized import STRIP
from ckptcore.transforms.quantize.base import QuantizedBase, on_grid_of
from ckptcore.transforms.quantize.modules import (
    Choice,
    linear_groups,
    module_of,
    unquantized_modules,
)


def like_base(model: Model, base: QuantizedBase | None, spared: set[str], report: Report) -> Choice:
    if base is None:
        raise OptionError(
            "--quantize like-base finds no quantized model in the source, --base or --assets.",
            "Pass --assets with the quantized release, or name a scheme.",
        )
    method, settings = detect.method(base.config) or "", dict(detect.settings(base.config))
    try:
        scheme = registry.schemes().get(method)
        if not (scheme and scheme.like):
            raise UnknownVariant(method or "a method without a name")
        likeness = scheme.like(settings)
        recipes = (
            _by_tensors(model, base, likeness) if base.weights else _by_config(model, likeness)
        )
    except UnknownVariant as variant:
        raise OptionError(
            f"{base.url} is quantized with {variant}, which ckptflow cannot write.",
            "Pass --dequantize in place of --quantize like-base, which keeps all of a fine-tune.",
        ) from None
    for names in linear_groups(model) if spared and model.architecture.family else ():
        if spared.intersection(names):
            spared = spared | set(names)
    if not (recipes := {name: recipe for name, recipe in recipes.items() if name not in spared}):
        raise OptionError(
            f"--quantize like-base finds no weight that {base.url} has quantized.",
            "The weights must have the base's names, and must not all be filtered out or kept.",
        )
    if unlisted := _unlisted(model, base, likeness, recipes):
        settings[likeness.list_key] = [*(settings.get(likeness.list_key) or ()), *unlisted]
        report.note(f"Not quantized, and added to the base's list: {some(unlisted, 3)}")
    carried = _carried_scales(model, base, likeness, recipes, report)
    return Choice(recipes, settings, f"to {method}, as in {base.url}", carried)


def _by_tensors(model: Model, base: QuantizedBase, likeness: Likeness) -> dict[str, Recipe]:
    coded = {name: node for name, node in base.weights.items() if is_dequantized(node)}
    return {
        name: _checked(_recipe_for(name, node, likeness), name, model.stored[name])
        for name, node in coded.items()
        if name in model.stored
    }


def _recipe_for(name: str, weight: Node, likeness: Likeness) -> Recipe:
    """The recipe that gives the weight's codes and blocks, and scales of the same dtype."""
    for recipe in likeness.recipes:
        if matrix := on_grid_of(recipe, weight):
            encoding, dtype = recipe.encoding, matrix.scales.dtype
            if encoding.rule == "two-level":
                return recipe
            # The inverse of a factor is exact only in fp32.
            rule = (
                "quotient" if encoding.rule == "reciprocal" and dtype is not F32 else encoding.rule
            )
            return replace(recipe, encoding=encoding._replace(rule=rule, scale_dtype=dtype.name))
    raise UnknownVariant(f"this layout of {name}")


def _by_config(model: Model, likeness: Likeness) -> dict[str, Recipe]:
    if len(likeness.recipes) != 1:
        raise OptionError(
            "The base's config has several kinds of weights, and only its tensors show which is "
            "which.",
            "Pass --assets with a folder that has the quantized weights too.",
        )
    (recipe,) = likeness.recipes
    return {
        name: _checked(recipe, name, model.stored[name])
        for names in linear_groups(model)
        if all(len(model.stored[n].shape) in recipe.dims for n in names)
        if all(likeness.covers(module_of(name)) for name in names)
        for name in names
    }


def _checked(recipe: Recipe, name: str, weight: Node) -> Recipe:
    *experts, rows, columns = recipe.oriented(weight).shape
    height = recipe.encoding.block[0]
    per_word = 1 if recipe.encoding.codes == "float8_e4m3fn" else 2 * recipe.words.size
    if STRIP % height or (experts and rows % height) or columns % per_word:
        raise UnknownVariant(f"blocks that do not fit the shape {list(weight.shape)} of {name}")
    return recipe


def _unlisted(
    model: Model, base: QuantizedBase, likeness: Likeness, recipes: dict[str, Recipe]
) -> list[str]:
    """The unquantized modules that the base's settings would have a loader take for quantized."""
    # The base's own list is right for the modules that the base has unquantized too.
    as_in_base = [name for name, node in base.weights.items() if not is_dequantized(node)]
    tied = model.with_tied_copies.keys() - model.stored.keys() if base.weights else ()
    left = unquantized_modules(model, [*recipes, *as_in_base, *tied])
    modules = list(filter(likeness.covers, left.modules))
    return [*modules, *map(likeness.name_holder, left.holders)] if modules else []


def _carried_scales(
    model: Model,
    base: QuantizedBase,
    likeness: Likeness,
    recipes: dict[str, Recipe],
    report: Report,
) -> Tensors:
    if not likeness.has_static_scales:
        return {}
    if not base.activation_scales:
        raise OptionError(
            f"{base.url} has calibrated scales for its activations, and its tensors are not there.",
            "Pass --assets with a folder that has the quantized weights too.",
        )
    plain = {module_of(name) for name in model.stored if name not in recipes}
    plain -= set(map(module_of, recipes))
    scales = {n: node for n, node in base.activation_scales.items() if module_of(n) not in plain}
    report.note(f"The calibrated scales of activations are the base's: {some(scales, 2)}")
    return scales
