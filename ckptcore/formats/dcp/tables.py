"""Describes a tensor of many chunks as one table, without an object for each chunk.

Any irregularity gives None. The chunks are then taken one by one, which names a fault.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ckptcore.containers.chunks import CHUNK, FEWEST, Chunks
from ckptcore.containers.copies import DIMS, Form
from ckptcore.containers.pickle.records import Fields
from ckptcore.storage.base import Entry
from ckptcore.tensors.assembly import is_exact_cover
from ckptcore.tensors.boxes import Shape, as_shape
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.scratch import Array


class _Cover(NamedTuple):
    """The chunks that are not empty. `corners` are their starts as an array."""

    starts: tuple[Shape, ...]
    shapes: tuple[Shape, ...]
    corners: Array


class _Files(NamedTuple):
    """The files of a tensor's chunks. The arrays have a file's number and size for each chunk."""

    urls: tuple[str, ...]
    numbers: Array
    sizes: Array


class Tables:
    """`places` is the metadata's `storage_data`, and `find_file` looks up a data file by name."""

    def __init__(self, places: dict[Any, Any], find_file: Callable[[str], Entry]) -> None:
        self._places = places
        # A model's layers are all cut alike, and lie in the same files.
        self._cover = lru_cache(32)(_cover)
        self._files = lru_cache(32)(partial(_find_files, find_file))

    def describe(
        self, name: str, dtype: DType, shape: Shape, chunks: tuple[Fields, ...]
    ) -> Chunks | None:
        if len(chunks) < FEWEST or len(shape) > DIMS or not (cover := self._cover(shape, chunks)):
            return None
        places: list[Any] = list(map(self._places.get, zip(repeat(name), cover.starts)))
        if set(map(type, places)) != {Fields}:
            return None
        names, offsets, lengths, transforms = zip(*places, strict=True)
        if any(transforms) or not _are_sizes(offsets + lengths) or set(map(type, names)) != {str}:
            return None
        pairs = list(zip(cover.shapes, lengths, strict=True))
        numbers = {pair: number for number, pair in enumerate(dict.fromkeys(pairs))}
        forms = tuple(Form(dtype, *pair) for pair in numbers)
        files, rows = self._files(names), np.zeros(len(places), CHUNK)
        rows["form"], rows["file"] = list(map(numbers.get, pairs)), files.numbers
        rows["offset"], rows["corner"][:, DIMS - len(shape) :] = offsets, cover.corners
        is_cut_short = (rows["offset"] + lengths > files.sizes).any()
        if is_cut_short or any(form.length <= form.nbytes for form in forms):
            return None
        return Chunks.of(dtype, shape, forms, files.urls, rows)


def _find_files(find_file: Callable[[str], Entry], names: tuple[str, ...]) -> _Files:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    entries = list(map(find_file, numbers))
    per_chunk = np.array([numbers[name] for name in names])
    sizes = np.array([entry.size for entry in entries])
    return _Files(tuple(entry.url for entry in entries), per_chunk, sizes[per_chunk])


def _cover(shape: Shape, chunks: tuple[Fields, ...]) -> _Cover | None:
    boxes = tuple((as_shape(start), size) for start, size in chunks if 0 not in as_shape(size))
    if len(boxes) < FEWEST or not is_exact_cover(shape, boxes):
        return None
    starts, shapes = zip(*boxes, strict=True)
    return _Cover(starts, shapes, np.array(starts, np.int64))


def _are_sizes(numbers: tuple[Any, ...]) -> bool:
    return set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**62
