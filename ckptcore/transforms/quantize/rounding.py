"""Decides how weights are rounded, and makes the matrices that are to be quantized.

Nearest rounding would put weights that lay on a scheme's grid, and have moved by less than half a
step, back where they were. That would undo a fine-tune, so such weights are rounded stochastically.
"""

from collections.abc import Mapping
from math import prod, sqrt
from zlib import crc32

import numpy as np

from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import concerning
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.quantization.scheme import Recipe
from ckptcore.report import Report
from ckptcore.tensors import quantized
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.compute import read_numbers
from ckptcore.tensors.dequantized import Scaled
from ckptcore.tensors.kernels import Sums
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import STRIP, Matrix
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.views import reshape
from ckptcore.transforms.quantize.base import QuantizedBase, on_grid_of
from ckptcore.transforms.quantize.modules import fused_weights

_MOST_SAMPLES = 16
# Off a grid, stochastic rounding has twice the squared error of nearest rounding. Near one it has
# far more. Without a base that is known to have the grid, the evidence must be stronger.
_NEAR_BASE, _NEAR_SOME_GRID = 2.2, 4.0
_NOISE = 40  # that ratio's sampling noise is below this over the root of the sample's size
# A scale in fp32 cannot be found again from weights in 16 bits, which alone gives this much error.
_UNMOVED_ERROR = 0.003
_CLOSE_TO_STEPS = 0.04  # a mean cosine, which is 0 off a grid and 0.5 on one


def prepare_matrices(
    model: Model,
    recipes: Mapping[str, Recipe],
    base: QuantizedBase | None,
    options: Options,
    report: Report,
) -> dict[str, Matrix]:
    weights = {name: _as_matrix(recipe, model.stored[name]) for name, recipe in recipes.items()}
    has_two_levels = any(recipe.encoding.rule == "two-level" for recipe in recipes.values())
    fused = fused_weights(model) if has_two_levels else {}
    matrices = {
        name: Matrix(weight, tuple(weights[n] for n in fused.get(name, ()) if n in weights))
        for name, weight in weights.items()
    }
    stochastic = {
        name: matrix._replace(seed=_seed(name), base=_base_of(name, matrix, recipes[name], base))
        for name, matrix in matrices.items()
    }
    if options.rounding != "stochastic" and not _lie_near_grid(stochastic, recipes, model, base):
        return matrices
    if options.rounding == "nearest":
        report.warn(
            "These weights lie near the scheme's grid, so nearest rounding undoes small changes.",
            "Leave out --rounding to keep a fine-tune.",
        )
        return matrices
    has_base = base and any(matrix.base for matrix in stochastic.values())
    scales = f", with the scales of {base.url} where they fit" if base and has_base else ""
    report.note(f"Rounded stochastically{scales}, so that small changes survive")
    return stochastic


def _as_matrix(recipe: Recipe, weight: Node) -> Node:
    *rows, columns = (oriented := recipe.oriented(weight)).shape
    return reshape(oriented, (prod(rows), columns))


def _seed(name: str) -> int:
    return crc32(name.encode("utf-8", "surrogatepass"))


def _base_of(
    name: str, matrix: Matrix, recipe: Recipe, base: QuantizedBase | None
) -> Scaled | None:
    earlier = on_grid_of(recipe, base.weights[name]) if base and name in base.weights else None
    return earlier if earlier and earlier.shape == matrix.weight.shape else None


def _lie_near_grid(
    matrices: Mapping[str, Matrix],
    recipes: Mapping[str, Recipe],
    model: Model,
    base: QuantizedBase | None,
) -> bool:
    """Whether the job itself has dequantized these weights, or else a sample says so."""
    anchored = [name for name, matrix in matrices.items() if matrix.base]
    if base and any(_is_made_from(model.stored[name], base.weights[name]) for name in anchored):
        return True
    if base and base.weights and not anchored:  # they come from another grid
        return False
    one_of_each = {skeleton(name): name for name in anchored or matrices}
    return any(
        _is_near_grid(name, matrices[name], recipes[name], _NEAR_BASE if base else _NEAR_SOME_GRID)
        for name in list(one_of_each.values())[:_MOST_SAMPLES]
    )


def _is_made_from(weight: Node, dequantized: Node) -> bool:
    codes = next(node.values for node in dequantized.walk() if isinstance(node, Scaled))
    return any(isinstance(node, Scaled) and node.values == codes for node in weight.walk())


def _is_near_grid(name: str, matrix: Matrix, recipe: Recipe, ratio: float) -> bool:
    """Round the first rows in both ways, and compare the errors."""
    rows = Box((0, 0), (min(STRIP, matrix.weight.shape[0]), matrix.weight.shape[1]))
    base = matrix.base and matrix.base.crop(rows)
    assert base is None or isinstance(base, Scaled)
    sample = Matrix(matrix.weight.crop(rows), seed=matrix.seed, base=base)
    with concerning(f"Tensor {name}"):
        if not base and recipe.encoding.codes == "int4":
            return _has_whole_steps(sample.weight, recipe.encoding.block_in(rows.shape)[1])
        sums = _quantize(sample, recipe)
    if base and not sums.change:
        return True
    is_unmoved = sqrt(sums.nearest_error / (sums.weight or 1)) < _UNMOVED_ERROR
    if not base and recipe.encoding.rule == "reciprocal" and is_unmoved:
        return False
    return sums.error > (ratio + _NOISE / sqrt(rows.numel)) * sums.nearest_error


def _has_whole_steps(weight: Node, group_size: int) -> bool:
    """int4's scale is not found again, but a group's largest weight is 7 or 8 steps from zero."""
    read_numbers(weight, Box.whole(weight.shape), rows := np.empty(weight.shape, "f4"), Reader())
    groups = np.abs(rows[:, : rows.shape[1] // group_size * group_size]).reshape(-1, group_size)
    with np.errstate(all="ignore"):
        shares = groups / groups.max(axis=1, keepdims=True)
    # The smallest and the largest weights are near whole steps on any grid.
    steps = np.concatenate([(s := shares * count)[(s > 1.5) & (s < 5.5)] for count in (7, 8)])
    closeness = np.cos(2 * np.pi * steps)
    return bool(closeness.sum() > _CLOSE_TO_STEPS * steps.size + 4 * sqrt(steps.size))


def _quantize(matrix: Matrix, recipe: Recipe) -> Sums:
    codes, reader = quantized.quantize(matrix, recipe.encoding, recipe.words).codes, Reader()
    codes.read(Box.whole(codes.shape), np.empty(codes.shape, codes.dtype.carrier), reader)
    return reader.sums[reader.tensor]
