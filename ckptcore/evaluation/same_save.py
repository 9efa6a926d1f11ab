"""Tells whether a reference was recorded from a checkpoint's weights, or at another save."""

from collections.abc import Iterable, Sequence

import numpy as np

from ckptcore.evaluation.reference import Checksum, Recording
from ckptcore.evaluation.runner import Runner
from ckptcore.storage import store
from ckptcore.tensors import compute, floats
from ckptcore.tensors.boxes import slab_boxes
from ckptcore.tensors.dtypes import BF16
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import files_of

_ELEMENTS = 2**22  # that are summed at a time


def is_of_this_save(recording: Recording, weights: Sequence[Node], runner: Runner) -> bool:
    """Judge by the recorded matrices, and by the files' times where those leave it open.

    A later step changes the values of most matrices. A faulty save only moves their elements, or
    changes a few of them. But a step that trains a part of the model also changes only a few.
    """
    # An adapter's factors say nothing about a model into which the adapter was merged.
    sizes = {node.numel for node in weights if len(node.shape) > 1}
    checksums = [each for each in recording.checksums if each.elements in sizes]
    recorded, found = len(checksums), _count_found(checksums, weights, runner)
    if recorded and (found == recorded or 2 * found <= recorded):
        return found == recorded
    return recording.saved_at is None or _last_written(weights) <= recording.saved_at


def _count_found(checksums: list[Checksum], weights: Iterable[Node], runner: Runner) -> int:
    lacking = list(checksums)
    for node in dict.fromkeys(weights):
        if compute.can_compute(node) and any(each.elements == node.numel for each in lacking):
            found = _checksum(node, runner)
            lacking = [each for each in lacking if not _agree(each, found)]
    return len(checksums) - len(lacking)


def _agree(one: Checksum, other: Checksum) -> bool:
    shares_a_sum = one.bf16_sum == other.bf16_sum or one.fp16_sum == other.fp16_sum
    return one.elements == other.elements and shares_a_sum


def _checksum(node: Node, runner: Runner) -> Checksum:
    bf16_sum = fp16_sum = 0
    for box in slab_boxes(node.shape, _ELEMENTS):
        numbers, rounded = np.empty(box.shape, np.float32), np.empty(box.shape, np.uint16)
        floats.widen(runner.read(node, [box])[0], node.dtype, numbers)
        floats.narrow(numbers, BF16, rounded)
        bf16_sum += int(rounded.view(np.int16).sum(dtype=np.int64))
        with np.errstate(over="ignore"):
            fp16_sum += int(numbers.astype(np.float16).view(np.int16).sum(dtype=np.int64))
    return Checksum(node.numel, bf16_sum, fp16_sum)


def _last_written(weights: Iterable[Node]) -> float:
    files = {url for node in weights for url in files_of(node)}
    return max((entry.modified for url in files if (entry := store(url).stat(url))), default=0)
