"""Finds the quantized model that a job's weights were fine-tuned from."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError
from ckptcore.formats.hf.index import has_weights
from ckptcore.job.schemes import LIKE_BASE
from ckptcore.quantization.dequantize import activation_scales
from ckptcore.quantization.detect import settings
from ckptcore.quantization.scheme import Recipe
from ckptcore.report import Report
from ckptcore.tensors.dequantized import Scaled, TwoLevel, block_counts, is_dequantized
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.views import reshape
from ckptcore.transforms.context import Context
from ckptcore.transforms.dequantize import quantized_config
from ckptcore.transforms.load import Input, load


class QuantizedBase(NamedTuple):
    """A quantized model. It has no tensors if only its config is at hand.

    Attributes:
        weights: Its dequantized tensors, by their published names.
        activation_scales: The scales that calibration gave it.
    """

    url: str
    config: Config
    weights: Tensors
    activation_scales: Tensors


def find_quantized_base(source: Input, context: Context) -> QuantizedBase | None:
    """The first quantized one of `--base`, `--assets` and the source."""
    options = context.options
    candidates = [(url, context.own_folders(url), True) for url in filter(None, [options.base])]
    candidates += [(folder.url, [folder], has_weights(folder)) for folder in context.assets]
    # A plain fine-tune may have its base's config. Such a config gives no weights to compare with.
    is_quantized = any(map(is_dequantized, source.model.stored.values()))
    candidates.append((source.url, source.folders, is_quantized))
    found = [(url, c, has) for url, folders, has in candidates if (c := quantized_config(folders))]
    if not found:
        return None
    url, config, has_tensors = found[0]
    if not has_tensors:  # the source may be the model whose config `--assets` has
        same = (url for url, other, has in found if has and settings(other) == settings(config))
        if (with_tensors := next(same, None)) is None:
            return QuantizedBase(url, config, {}, {})
        url = with_tensors
    try:
        return _load(url, config, source, context)
    except (OptionError, SourceError):
        if options.quantize == LIKE_BASE:
            raise
        return None  # another scheme was asked for, so an unreadable base is no obstacle


def _load(url: str, config: Config, source: Input, context: Context) -> QuantizedBase:
    update = {"dequantize": True, "source_names": None, "run_folder": None}
    quiet = replace(context, options=context.options.model_copy(update=update), report=Report())
    stored, weights = context.open(url).tensors, load(url, quiet, source).model.published.tensors
    if not any(map(is_dequantized, weights.values())):
        return QuantizedBase(url, config, {}, {})
    scales = {name: stored[name] for name in activation_scales(stored)}
    return QuantizedBase(url, config, weights, scales)


def on_grid_of(recipe: Recipe, weight: Node) -> Scaled | None:
    """A dequantized weight as a matrix, if it has the codes and the blocks of `recipe`."""
    encoding = recipe.encoding
    node = recipe.oriented(weight) if len(weight.shape) in recipe.dims else None
    if not isinstance(node, Scaled) or node.zeros or node.codes != encoding.codes:
        return None
    *experts, rows, columns = node.shape
    block = min(encoding.block[0], rows), min(encoding.block[1], columns)
    has_two_levels = isinstance(node.scales, TwoLevel) and node.scales.divides
    if node.block != (*(1 for _ in experts), *block) or (experts and rows % encoding.block[0]):
        return None
    if (encoding.rule == "two-level") != has_two_levels:
        return None
    shape = prod(experts) * rows, columns
    scales = reshape(node.scales, block_counts(shape, block))
    return Scaled(node.dtype, shape, node.codes, block, reshape(node.values, shape), scales)
