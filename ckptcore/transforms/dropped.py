"""A trainer's buffer that the export has no name for changes the model, unless it is zero."""

from collections.abc import Mapping

import numpy as np

from ckptcore.errors import concerning, some
from ckptcore.tensors.boxes import slab_boxes
from ckptcore.tensors.compute import read_numbers
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import scratch


def about_dropped(buffers: Mapping[str, Node]) -> list[str]:
    """Warnings. These are the only weights that planning reads: a number per expert and layer."""
    largest, reader = 0.0, Reader()
    for name, node in buffers.items():
        for box in slab_boxes(node.shape, 2**16) if node.dtype.floating else ():
            with scratch(box.shape, np.float64) as numbers, concerning(f"Tensor {name}"):
                read_numbers(node, box, numbers, reader)
                largest = max(largest, float(np.abs(np.nan_to_num(numbers, nan=np.inf)).max()))
    if not largest:
        return []
    return [
        f"The routing bias ({some(buffers, 1)}) has no place in this model, and is left out. It is "
        f"not zero but up to {largest:.2g}, so some tokens go to other experts than in training."
    ]
