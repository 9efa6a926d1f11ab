"""Tells from a matrix's first rows whether its weights lie near a scheme's grid.

The rows are rounded in both ways. Off a grid, stochastic rounding has about twice the squared error
of nearest rounding. Near a grid it has far more.
"""

from math import sqrt

import numpy as np

from ckptcore.errors import concerning
from ckptcore.quantization.scheme import Recipe
from ckptcore.storage import store, urls
from ckptcore.storage.base import File, MemoryFile, PatchedFile
from ckptcore.tensors import floats, quantized
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.compute import read_numbers
from ckptcore.tensors.dequantized import Scaled
from ckptcore.tensors.kernels import Sums
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import STRIP, Matrix
from ckptcore.tensors.reader import Reader, reading_from
from ckptcore.tensors.scratch import Array
from ckptcore.tensors.stored import Stored

# Ratios of the two errors. Without a base that is known to have the grid, the evidence must be
# stronger.
_OFF_GRID, _NEAR_BASE, _NEAR_SOME_GRID = 2.0, 2.2, 4.0
_OVER_CONTROL = 1.5  # small, because losing a fine-tune is worse than adding some error
_NOISE = 40  # a ratio's sampling noise is below this over the root of the sample's size
_DRAWS = 64  # of random bits; with a few large weights, one draw says little
# A scale in fp32 cannot be found again from weights in 16 bits, which alone gives this much error.
_UNMOVED_ERROR = 0.003
_CLOSE_TO_STEPS = 0.04  # a mean cosine, which is 0 off a grid and 0.5 on one


def is_near_grid(name: str, matrix: Matrix, recipe: Recipe, has_base: bool) -> bool:
    """`has_base` says whether the job has a quantized base, even one without this weight."""
    rows = Box((0, 0), (min(STRIP, matrix.weight.shape[0]), matrix.weight.shape[1]))
    base, block = matrix.base and matrix.base.crop(rows), recipe.encoding.block_in(rows.shape)
    assert base is None or isinstance(base, Scaled)
    sample = Matrix(matrix.weight.crop(rows), seed=matrix.seed, base=base)
    with concerning(f"Tensor {name}"):
        if not base and recipe.encoding.codes == "int4":
            return _has_whole_steps(sample.weight, block[1])
        sums = _quantize(sample, recipe)
        if base and not sums.change:
            return True
        is_unmoved = sqrt(sums.nearest_error / (sums.weight or 1)) < _UNMOVED_ERROR
        if not base and recipe.encoding.rule == "reciprocal" and is_unmoved:
            return False
        least = (_NEAR_BASE if has_base else _NEAR_SOME_GRID) + _NOISE / sqrt(rows.numel)
        if sums.error <= least * sums.nearest_error:
            return False
        # Outliers raise the ratio too, since they set the scales and leave their neighbours near
        # zero. But then the ratio stays as high when the weights are moved off any grid.
        with reading_from(fetched := _fetch(sample)):
            ratio, shaken = _excess_ratio(sample, recipe), _shaken_off_grid(sample.weight, block)
        return ratio > _OVER_CONTROL * _control_ratio(sample, recipe, shaken, fetched)


def _fetch(sample: Matrix) -> dict[str, File]:
    """Fetch the sample's bytes from a store once, since each draw reads them again."""
    ranges: dict[str, list[tuple[int, int]]] = {}
    for node in filter(None, (sample.weight, sample.base)):
        for url, offset, size, _ in node.extents(Box.whole(node.shape)):
            if not urls.is_local(url):
                ranges.setdefault(url, []).append((offset, size))
    return {url: PatchedFile(store(url).open(url), own) for url, own in ranges.items()}


def _excess_ratio(sample: Matrix, recipe: Recipe) -> float:
    """By how much the ratio of the two errors exceeds the usual one, over many draws."""
    draws = [_quantize(sample._replace(seed=seed), recipe) for seed in range(_DRAWS)]
    error, nearest_error = sum(d.error for d in draws), sum(d.nearest_error for d in draws)
    return error / nearest_error - _OFF_GRID if nearest_error else np.inf


def _control_ratio(
    sample: Matrix, recipe: Recipe, shaken: bytes, fetched: dict[str, File]
) -> float:
    """The excess ratio of the sample with `shaken` in place of its weights."""
    weight, file = sample.weight, MemoryFile("the control", shaken)
    control = Stored.dense(weight.dtype, weight.shape, Blob(file.url, 0, weight.nbytes))
    with reading_from(fetched | {file.url: file}):
        return _excess_ratio(sample._replace(weight=control), recipe)


def _shaken_off_grid(weight: Node, block: Shape) -> bytes:
    """Scale each weight at random. The largest of each block stays, and stays the largest."""
    numbers = _numbers_of(weight)
    maxima = np.abs(numbers)
    for axis, (size, side) in enumerate(zip(weight.shape, block, strict=True)):
        per_block = np.maximum.reduceat(maxima, range(0, size, side), axis)
        maxima = per_block.take(np.arange(size) // side, axis)
    factors = np.random.default_rng(0).uniform(0.6, 1.4, weight.shape)
    factors = np.where(np.abs(numbers) * factors < maxima, factors, 1 / factors)
    shaken = np.where(np.abs(numbers) == maxima, numbers, numbers * factors)
    floats.narrow(shaken, weight.dtype, bits := np.empty(weight.shape, weight.dtype.carrier))
    return bits.tobytes()


def _numbers_of(weight: Node) -> Array:
    read_numbers(weight, Box.whole(weight.shape), numbers := np.empty(weight.shape, "f4"), Reader())
    return numbers


def _has_whole_steps(weight: Node, group_size: int) -> bool:
    """int4's scale is not found again, but a group's largest weight is 7 or 8 steps from zero."""
    rows = _numbers_of(weight)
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
