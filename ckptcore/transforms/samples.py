"""Reads a few thousand numbers of a tensor, to tell whether two tensors are the same weight."""

from collections.abc import Sequence

import numpy as np

from ckptcore.errors import concerning
from ckptcore.tensors.boxes import slab_boxes
from ckptcore.tensors.compute import read_numbers
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import Array

_ELEMENTS, _TENSORS = 4096, 8
_ROUNDING = 2**-7  # twice that of bf16, the coarsest type that a copy of a weight may have
_SMALLEST = 1e-7  # fp16 keeps no digits below this


def spread_over(names: Sequence[str]) -> Sequence[str]:
    """A few of `names`, evenly spaced."""
    return names[:: max(1, len(names) // _TENSORS)]


def sample(name: str, node: Node) -> Array:
    """The first numbers of a floating tensor that is not empty."""
    box = next(iter(slab_boxes(node.shape, _ELEMENTS)))
    with concerning(f"Tensor {name}"):
        read_numbers(node, box, numbers := np.empty(box.shape, np.float64), Reader())
    return numbers


def differ(name: str, a: Node, b: Node, exactly: bool = False) -> bool:
    """Whether two tensors of one shape differ. A cast's rounding counts only if `exactly`."""
    if exactly and a.dtype is b.dtype:
        return not np.array_equal(sample(name, a), sample(name, b), equal_nan=True)
    return not np.allclose(sample(name, a), sample(name, b), _ROUNDING, _SMALLEST, equal_nan=True)
