"""Judges a trainer's routing bias that the export's model has no place for.

The bias is added to the router's scores, so leaving it out sends tokens to other experts.
"""

import numpy as np

from ckptcore.errors import SourceError, concerning, some
from ckptcore.report import Report
from ckptcore.tensors.boxes import slab_boxes
from ckptcore.tensors.compute import read_numbers
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import scratch

# Of the mean score, which is 1 / experts. A bias grows by about 1e-3 in a training step.
_NEGLIGIBLE = 0.05


def judge_routing_bias(buffers: Tensors, report: Report) -> SourceError | None:
    """The error, if the buffers are too large to be left out. A small bias gets a warning."""
    spreads = {name: _spread(name, node) for name, node in buffers.items()}
    if not any(spreads.values()):
        return None
    cause = (
        f"The routing bias ({some(buffers, 1)}) has no place in this model. Its values differ by "
        f"up to {max(spreads.values()):.2g}, so without it some tokens go to other experts than "
        "in training."
    )
    if all(spreads[name] * node.numel <= _NEGLIGIBLE for name, node in buffers.items()):
        report.warn(cause)
        return None
    return SourceError(
        cause, "--to dcp keeps the trained model, for the trainer's own code to run."
    )


def _spread(name: str, node: Node) -> float:
    """Adding one number to every expert's score changes nothing, so only differences count."""
    low, high, reader = np.inf, -np.inf, Reader()
    for box in slab_boxes(node.shape, 2**16) if node.dtype.floating else ():
        with scratch(box.shape, np.float64) as numbers, concerning(f"Tensor {name}"):
            read_numbers(node, box, numbers, reader)
            if not np.isfinite(numbers).all():
                return np.inf
            low, high = min(low, float(numbers.min())), max(high, float(numbers.max()))
    return max(high - low, 0.0)
