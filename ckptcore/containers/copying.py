"""Carries out a table of copies with the compiled loop, which releases the GIL.

That loop takes the small, regular copies. Any other box is read through its chunk's node. So is a
damaged chunk, whose node then names the fault.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ckptcore.containers.copies import DIMS, NO_CRC, Copies, Form, padded
from ckptcore.containers.dcp_item import Archived
from ckptcore.containers.frames import FramePattern, learn_frame
from ckptcore.errors import concerning
from ckptcore.native.library import call
from ckptcore.storage import urls
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.reader import Extent, Reader
from ckptcore.tensors.scratch import Array, scratch
from ckptcore.tensors.stored import Leaf, Stored
from ckptcore.tensors.stretches import FIELDS, Stretches
from ckptcore.util.sizes import KiB, MiB

_ARENA = MiB + 16 * KiB  # a larger piece is worth a node, which reads straight into its place
_KEPT_FRAMES = 4096
_NOT_COPIED, _FRAME_DIFFERS, _DONE, _PARTIAL = range(4)  # as in `native/core.h`
_OUTCOME = np.dtype([("status", "<i8"), ("stretch", "<i8", FIELDS)])
_NO_FRAME = FramePattern(head=-1)
_NO_PATHS = np.empty(0, np.uint8), np.empty(0, np.int64)

# A frame only says what certain bytes mean, so it holds for every file of every job.
_frames: dict[Form, FramePattern] = {}


def leaf_of(form: Form, url: str, offset: int, crc: int) -> Leaf:
    if form.is_bare:
        blob = Blob(url, offset, form.length, None if crc == NO_CRC else crc)
        return Stored.dense(form.dtype, form.shape, blob)
    return Archived(form.dtype, form.shape, url, offset, form.length, False)


def copy(copies: Copies, out: Array, reader: Reader) -> Stretches:
    """Fill the targets of `copies` in the bytes `out`.

    Returns the CRCs of the chunks that the compiled loop read in part, for the caller to check.
    """
    if not len(copies.rows):
        return Stretches()
    copies = _in_file_order(copies)
    _, outcomes = _run(copies, out, reader)
    status = outcomes["status"]
    if status.min() < _DONE:
        _copy_by_nodes(copies, copies.rows.take(np.flatnonzero(status < _DONE)), out, reader)
    return Stretches(copies.urls, copies.names, outcomes["stretch"][status == _PARTIAL])


def _copy_by_nodes(copies: Copies, left: Array, out: Array, reader: Reader) -> None:
    targets = (left[field].tolist() for field in ("tensor", "target", "steps"))
    for (leaf, box), tensor, target, steps in zip(_boxes(copies, left), *targets, strict=True):
        into = np.ndarray(
            box.shape, leaf.dtype.carrier, out, target, steps[DIMS - len(box.shape) :]
        )
        with _concerning(copies.names[tensor], reader):
            leaf.read(box, into, reader)


def extents(copies: Copies) -> Iterator[Extent]:
    for leaf, box in _boxes(copies, copies.rows):
        yield from leaf.extents(box)


def compare_frames(copies: Copies, reader: Reader) -> tuple[dict[Form, int], set[str]]:
    """Return the size of each form's head, and the tensors with an unusual or unreadable chunk.

    Each copy must be of one element, and have the target 0.
    """
    widest, copies = max(form.dtype.size for form in copies.forms), _in_file_order(copies)
    frames, outcomes = _run(copies, np.empty(widest, np.uint8), reader)
    heads = {form: frame.head for form, frame in zip(copies.forms, frames, strict=True)}
    unusual = set(copies.rows["tensor"][outcomes["status"] < _DONE].tolist())
    return heads, {copies.names[tensor] for tensor in unusual}


def _in_file_order(copies: Copies) -> Copies:
    order = np.lexsort((copies.rows["offset"], copies.rows["file"]))
    return copies._replace(rows=copies.rows.take(order))


def _boxes(copies: Copies, rows: Array) -> Iterator[tuple[Leaf, Box]]:
    fields = (rows[field].tolist() for field in ("form", "file", "offset", "crc", "start", "shape"))
    for form, file, offset, crc, start, shape in zip(*fields, strict=True):
        leaf = leaf_of(copies.forms[form], copies.urls[file], offset, crc)
        first = DIMS - len(leaf.shape)
        yield leaf, Box(tuple(start[first:]), tuple(shape[first:]))


def _run(copies: Copies, out: Array, reader: Reader) -> tuple[list[FramePattern], Array]:
    """Let the compiled loop take what it can. Return each form's frame and each row's outcome."""
    outcomes = np.zeros(len(copies.rows), _OUTCOME)
    paths = _local_paths(copies.urls)
    chosen = np.arange(len(outcomes)) if paths else _whole_and_small(copies)
    frames = _frames_of(copies, chosen, reader)
    tables = _frame_tables(copies.forms, tuple(frames))
    reader.raise_if_stopped()
    with scratch((_ARENA,), np.uint8) as arena:
        if paths:
            call("run_copies", copies.rows, *tables, *paths, arena, out, outcomes)
        else:
            for batch, rows in _fetched(copies, chosen, arena, reader):
                found = np.zeros(len(batch), _OUTCOME)
                call("run_copies", rows, *tables, *_NO_PATHS, arena, out, found)
                outcomes[batch] = found
    for form in set(copies.rows["form"][outcomes["status"] == _FRAME_DIFFERS].tolist()):
        _frames.pop(copies.forms[form], None)  # it may be that of another checkpoint
    return frames, outcomes


def _whole_and_small(copies: Copies) -> Array:
    """The rows to fetch from a store. A node keeps a chunk's frame while it reads the parts."""
    shapes = np.array([padded(form.shape, 1) for form in copies.forms])
    is_small = np.array([form.length <= _ARENA for form in copies.forms])
    forms = copies.rows["form"]
    return np.flatnonzero(is_small[forms] & (copies.rows["shape"] == shapes[forms]).all(1))


def _fetched(
    copies: Copies, chosen: Array, arena: Array, reader: Reader
) -> Iterator[tuple[list[int], Array]]:
    """Fill the arena with chunks, again and again. Yield their numbers and rows in the arena."""
    rows, memory = copies.rows.take(chosen), arena.data
    columns = (rows[field].tolist() for field in ("form", "file", "offset", "tensor"))
    first = filled = 0
    for number, (form, file, offset, tensor) in enumerate(zip(*columns, strict=True)):
        length = copies.forms[form].length
        if filled + length > len(arena):
            yield chosen[first:number].tolist(), rows[first:number]
            first, filled = number, 0
        with _concerning(copies.names[tensor], reader):
            reader.file(copies.urls[file]).read_into(offset, memory[filled : filled + length])
        rows["offset"][number] = filled
        filled += length
    yield chosen[first:].tolist(), rows[first:]


def _frames_of(copies: Copies, chosen: Array, reader: Reader) -> list[FramePattern]:
    frames = [_frames.get(form, _NO_FRAME) for form in copies.forms]
    if _NO_FRAME not in frames:
        return frames
    if len(_frames) > _KEPT_FRAMES:
        _frames.clear()
    numbers, firsts = np.unique(copies.rows["form"][chosen], return_index=True)
    for number, row in zip(numbers.tolist(), copies.rows.take(chosen[firsts]), strict=True):
        if frames[number] is _NO_FRAME:
            form, url = copies.forms[number], copies.urls[row["file"]]
            if frame := learn_frame(form, url, int(row["offset"]), reader):
                frames[number] = _frames[form] = frame
    return frames


@lru_cache(64)
def _frame_tables(forms: tuple[Form, ...], frames: tuple[FramePattern, ...]) -> tuple[Array, Array]:
    """The `Frame`s of `native/core.h`, and their patterns."""
    starts = accumulate((len(frame.pattern) for frame in frames), initial=0)
    table = [
        (frame.head, frame.tail, start, frame.crc_in_tail, form.dtype.size, *padded(form.shape, 1))
        for form, frame, start in zip(forms, frames, starts, strict=False)
    ]
    patterns = b"".join(frame.pattern for frame in frames)
    return np.array(table, np.int64), np.frombuffer(patterns, np.uint8)


@lru_cache(16)
def _local_paths(files: tuple[str, ...]) -> tuple[Array, Array] | None:
    """The paths as C strings, and where each begins. None if the files are on a store."""
    if not all(map(urls.is_local, files)):
        return None
    paths = [os.fsencode(path) + b"\0" for path in files]
    starts = [*accumulate(map(len, paths[:-1]), initial=0)]
    return np.frombuffer(b"".join(paths), np.uint8), np.array(starts, np.int64)


def _concerning(name: str, reader: Reader) -> AbstractContextManager[None]:
    """Name a row's tensor in errors. If the name is empty, the caller has done that."""
    if not name:
        return nullcontext()
    reader.tensor = name
    return concerning(f"Tensor {name}")
