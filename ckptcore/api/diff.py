"""Two checkpoints of any formats, tensor by tensor, in bounded memory."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ckptcore.api.config_diff import compare_configs
from ckptcore.api.reading import dequantize_if_supported, reading_context
from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import natural_key
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import settle
from ckptcore.errors import OptionError, SourceError, concerning, storage_faults
from ckptcore.formats.assets import find_config
from ckptcore.formats.peft.keys import is_lora
from ckptcore.formats.peft.settings import stored_settings
from ckptcore.formats.registry import namings
from ckptcore.models.architecture import Architecture
from ckptcore.models.model import Model
from ckptcore.models.recognition import comparable, recognize
from ckptcore.quantization import detect
from ckptcore.storage import pin, urls
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dequantized import is_dequantized
from ckptcore.tensors.dtypes import F4_PAIR
from ckptcore.tensors.floats import widen
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input, load_source
from ckptcore.transforms.lora.apply import apply_own_adapter

_STEP = 2**18  # elements at a time: a few float64 arrays of them stay in the cache


def compare(
    first: str,
    second: str,
    selection: str = "model",
    dequantize: bool = False,
    assets: str | None = None,
    source_names: str | None = None,
) -> dict[str, Any]:
    """The names that only one side has, and how each of the other tensors differs.

    A quantized model is dequantized if the other is plain, and with `dequantize` in any case.
    `source_names` translates the names of `first`.
    """
    places = [urls.as_source(url) for url in (first, second)]
    options = {"select": selection, "dequantize": dequantize, "assets": assets}
    with storage_faults(), WorkerPool(remote=any(map(urls.protocol, places))) as pool:
        contexts = [
            reading_context(**options, source_names=source_names),
            reading_context(**options),
        ]
        places = list(map(pin, places))
        a, b = _tensors_to_compare(places, contexts)
        configs = [_own_config(url, each) for url, each in zip(places, contexts, strict=True)]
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
            f"{side}: {note}"
            for side, context in zip("AB", contexts, strict=True)
            for note in (*context.report.notes, *map(str, context.report.warnings))
        ],
        "identical": len(shared) - len(different),
        "only_in_a": only_a,
        "only_in_b": only_b,
        "different": different,
        "config": compare_configs(*configs),
    }


def _own_config(url: str, context: Context) -> Config:
    folders = context.own_folders(url)
    if adapter := stored_settings(folders):  # PEFT saves its sets in any order
        return {k: sorted(v, key=str) if isinstance(v, list) else v for k, v in adapter[0].items()}
    found = find_config(folders)
    return found.config if found else {}


def _rounded_like(node: Node, other: Node) -> Node:
    """A dequantized weight has no dtype of its own, so it takes that of a plain one."""
    if node.dtype is other.dtype or not can_compute(other):
        return node
    return cast(node, other.dtype) if is_dequantized(node) else node


def _tensors_to_compare(
    places: list[str], contexts: list[Context]
) -> tuple[dict[str, Node], dict[str, Node]]:
    sides = list(zip(places, contexts, strict=True))
    quantized = [bool(detect.marks(context.open(url).tensors)) for url, context in sides]
    if sum(quantized) == 1 and not contexts[0].options.dequantize:
        sides = [(url, dequantize_if_supported(url, context)) for url, context in sides]
    a, b = (load_source(url, context) for url, context in sides)
    if a.selection.state and b.selection.state:
        return dict(a.checkpoint.tensors), dict(b.checkpoint.tensors)
    if is_lora(a.model.stored) and is_lora(b.model.stored):
        return _aligned(a.model, b.model)
    return _aligned(_as_exported(a, sides[0][1]), _as_exported(b, sides[1][1]))


def _as_exported(loaded: Input, context: Context) -> Model:
    """The model with its adapter merged, if `convert` would merge that without being asked."""
    with suppress(OptionError, SourceError):
        return apply_own_adapter(loaded, context)
    return loaded.model


def _aligned(a: Model, b: Model) -> tuple[dict[str, Node], dict[str, Node]]:
    """Both models in one naming and with their tied copies, so that a source equals its export."""
    first = _recognized(a, a.config or b.config)
    models = comparable(first, _recognized(b, first.architecture))
    published = [model.published.tensors for model in models]
    either, both = published[0].keys() | published[1], published[0].keys() & published[1]
    left, right = (
        {
            name: node
            for name, node in model.with_tied_copies.items()
            if name in both or (name in either and not _is_optional(model, name))
        }
        for model in models
    )
    return left, right


def _recognized(model: Model, known: Architecture | Config) -> Model:
    return recognize(model.url, model.stored, known, namings(), model.settings.naming)


def _is_optional(model: Model, name: str) -> bool:
    return model.is_no_weight(name) or name in model.architecture.facts.unsaved


def _largest_gaps(pairs: dict[str, tuple[Node, Node]], pool: WorkerPool) -> dict[str, float]:
    """The largest difference of each tensor whose values or bits differ."""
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
