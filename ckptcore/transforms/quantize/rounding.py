"""Decides how weights are rounded, and makes the matrices that are to be quantized.

Nearest rounding would put weights that lay on a scheme's grid, and have moved by less than half a
step, back where they were. That would undo a fine-tune, so such weights are rounded stochastically.
"""

from collections.abc import Mapping
from math import prod
from zlib import crc32

from ckptcore.checkpoint.names import skeleton
from ckptcore.job.options import Options
from ckptcore.models.model import Model
from ckptcore.quantization.scheme import Recipe
from ckptcore.report import Report
from ckptcore.tensors.dequantized import Scaled
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import Matrix
from ckptcore.tensors.views import reshape
from ckptcore.transforms.quantize.base import QuantizedBase, on_grid_of
from ckptcore.transforms.quantize.modules import fused_weights
from ckptcore.transforms.quantize.near_grid import is_near_grid

_MOST_SAMPLES = 16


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
        is_near_grid(name, matrices[name], recipes[name], has_base=base is not None)
        for name in list(one_of_each.values())[:_MOST_SAMPLES]
    )


def _is_made_from(weight: Node, dequantized: Node) -> bool:
    codes = next(node.values for node in dequantized.walk() if isinstance(node, Scaled))
    return any(isinstance(node, Scaled) and node.values == codes for node in weight.walk())
