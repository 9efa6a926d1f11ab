"""Two checkpoints of any formats, tensor by tensor, in bounded memory."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.names import natural_key
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import settle
from ckptcore.errors import OptionError, SourceError, concerning, redact, storage_faults
from ckptcore.formats.detection import open_source
from ckptcore.job.options import Job
from ckptcore.models.model import Model, comparable
from ckptcore.quantization import detect
from ckptcore.storage import urls
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dequantized import is_dequantized
from ckptcore.tensors.dtypes import F4_PAIR
from ckptcore.tensors.floats import widen
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array
from ckptcore.transforms.dequantize import dequantize as make_plain
from ckptcore.transforms.dequantize import dequantize_if_able
from ckptcore.transforms.inputs import JobInputs
from ckptcore.transforms.lora.adapter import is_lora
from ckptcore.transforms.opening import as_model, folders_around, open_selected

_STEP = 2**18  # elements at a time: a few float64 arrays of them stay in the cache


def compare(
    first: str, second: str, selection: str = "model", dequantize: bool = False
) -> dict[str, Any]:
    """Names on one side only, and for each tensor that differs, how.

    A quantized model is dequantized if the other is plain, and with `dequantize` in any case.
    """
    remote = any(urls.protocol(urls.normalize(url)) for url in (first, second))
    with storage_faults(), WorkerPool(remote=remote) as pool:
        models = [open_selected(url, selection) for url in (first, second)]
        if dequantize:
            models = [make_plain(model) for model in models]
        elif sum(bool(detect.marks(model.tensors)) for model in models) == 1:
            models = [dequantize_if_able(model) for model in models]
        if selection != "all" and sum(is_lora(model.tensors) for model in models) == 1:
            models = [_as_exported(m, url) for m, url in zip(models, (first, second), strict=True)]
        a, b = _aligned(models[0], models[1], selection)
        shared = sorted(a.keys() & b.keys(), key=natural_key)
        for name in shared:
            a[name], b[name] = _rounded_like(a[name], b[name]), _rounded_like(b[name], a[name])
        gaps = _largest_gaps({n: (a[n], b[n]) for n in shared if a[n].shape == b[n].shape}, pool)
    different = {
        name: {
            "shapes": [list(a[name].shape), list(b[name].shape)],
            "dtypes": [a[name].dtype.name, b[name].dtype.name],
            "max_difference": gaps.get(name, 0.0 if a[name].shape == b[name].shape else None),
        }
        for name in shared
        if name in gaps or (a[name].shape, a[name].dtype) != (b[name].shape, b[name].dtype)
    }
    only_a, only_b = (sorted(x.keys() - y.keys(), key=natural_key) for x, y in ((a, b), (b, a)))
    return {
        "equal": not (different or only_a or only_b),
        "notes": [
            f"{side}: {redact(note)}"
            for side, m in zip("AB", models, strict=True)
            for note in m.notes
        ],
        "identical": len(shared) - len(different),
        "only_in_a": only_a,
        "only_in_b": only_b,
        "different": different,
    }


def _rounded_like(node: Node, other: Node) -> Node:
    """A dequantized weight has no dtype of its own, so it takes that of a plain one."""
    if node.dtype is other.dtype or not can_compute(other):
        return node
    return cast(node, other.dtype) if is_dequantized(node) else node


def _as_exported(model: Checkpoint, url: str) -> Checkpoint:
    """With its adapter merged, if it has one that `convert` would merge unasked."""
    inputs, url = Inputs(), urls.normalize(url)
    reading = JobInputs(Job(source=url, dest=url), inputs, open_source)
    with suppress(OptionError, SourceError):
        return reading.merged_or_adapter(model, folders_around(model, url, inputs))
    return model


def _aligned(
    a: Checkpoint, b: Checkpoint, selection: str
) -> tuple[dict[str, Node], dict[str, Node]]:
    """A source and its export compare equal: in one naming, with tied weights on both sides."""
    if selection == "all":
        return a.tensors, b.tensors
    first = as_model(replace(a, config=a.config or b.config))
    models = comparable(first, as_model(b, like=first))
    published = [model.published.tensors for model in models]
    either, both = published[0].keys() | published[1], published[0].keys() & published[1]
    left, right = (
        {
            name: node
            for name, node in model.filled(tensors).items()
            if name in both or (name in either and not _is_optional(model, name))
        }
        for model, tensors in zip(models, published, strict=True)
    )
    return left, right


def _is_optional(model: Model, name: str) -> bool:
    return model.is_no_weight(name) or name in model.architecture.entry.unsaved


def _largest_gaps(pairs: dict[str, tuple[Node, Node]], pool: WorkerPool) -> dict[str, float]:
    """Only for the tensors whose values or bits differ."""
    reader, lock = pool.reader(), threading.Lock()
    gaps: dict[str, float] = {}

    def boxes() -> Iterator[tuple[str, Box]]:
        return ((n, box) for n, (a, _) in pairs.items() for box in slab_boxes(a.shape, _STEP))

    def reads(item: tuple[str, Box]) -> Iterator[Extent]:
        name, box = item
        return (extent for node in pairs[name] for extent in node.extents(box))

    def measure(item: tuple[str, Box]) -> None:
        name, box = item
        reader.tensor = name
        with concerning(f"Tensor {name}"):
            gap = _gap(*pairs[name], box, reader)
        with lock:
            if gap is not None:
                gaps[name] = max(gaps.get(name, 0.0), gap)

    pool.each(measure, boxes(), reads)
    settle(reader.crc_tracker.unsettled(), pool)
    return gaps


def _gap(a: Node, b: Node, box: Box, reader: Reader) -> float | None:
    x, y = (np.empty(box.shape, node.dtype.carrier) for node in (a, b))
    a.read(box, x, reader)
    b.read(box, y, reader)
    if a.dtype is b.dtype and x.tobytes() == y.tobytes():
        return None
    with np.errstate(all="ignore"):
        x, y = _numbers(x.reshape(-1), a), _numbers(y.reshape(-1), b)
        unequal = (x != y) & ~((x != x) & (y != y))
        gaps = np.abs(x[unequal] - y[unequal]).astype(np.float64)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _numbers(raw: Array, node: Node) -> Array:
    if node.dtype.floating:
        numbers = np.empty(raw.shape, np.float64)
        widen(raw, node.dtype, numbers)
        return numbers
    # Wide enough to subtract any two 64-bit integers exactly, where the platform has it.
    typed = raw if node.dtype is F4_PAIR else raw.view(node.dtype.name)
    return typed if "complex" in node.dtype.name else typed.astype(np.longdouble)
