"""Random recipes against numpy, over random boxes, strides and buffer sizes."""

import json
import tempfile
import zlib
from math import prod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import settle
from ckptcore.errors import SourceError
from ckptcore.tensors.assembly import assemble, replicated
from ckptcore.tensors.boxes import Box, first_miscovered, range_boxes
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.compute import Product, weighted_sum
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.transposing import Budget
from ckptcore.tensors.views import Permute, Shuffle, reshape
from ckptcore.workspace.plan_codec import load_node

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def box_in(draw, shape):
    start = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(start, tuple(draw(st.integers(1, n - a)) for a, n in zip(start, shape, strict=True)))


def stored(draw, array, path):
    """`array` on disk with its dims in any order, gaps between its rows, and bytes before it."""
    order = draw(st.permutations(range(array.ndim)))
    padded = [array.shape[axis] + draw(st.integers(0, 2)) for axis in order]
    first = draw(st.integers(0, 3))
    memory = np.full(first + prod(padded), -1, np.float32)
    view = (
        memory[first:].reshape(padded).transpose(np.argsort(order))[Box.whole(array.shape).slices]
    )
    view[...] = array
    with path.open("ab") as file:
        file.write(b"x" * draw(st.integers(0, 5)))
        blob = Blob(str(path), file.tell(), memory.nbytes, zlib.crc32(memory))
        file.write(memory)
    return Stored(F32, array.shape, blob, first, tuple(step // 4 for step in view.strides))


def recipe(draw, array, path, depth=3):
    """Some recipe whose value is `array`."""

    def inner(values):
        return recipe(draw, np.asarray(values), path, depth - 1)

    kinds = ["tiled", "reshape", "window", "transpose", "shuffle", "sum", "replicas", "stored"]
    kind = draw(st.sampled_from(kinds)) if depth and array.ndim else "stored"
    if kind == "tiled":
        axis = draw(st.integers(0, array.ndim - 1))
        cuts = sorted(draw(st.sets(st.integers(0, array.shape[axis] - 1), max_size=3)) | {0})
        pieces = zip(cuts, np.split(array, cuts[1:], axis), strict=True)
        tiles = [(Box.whole(array.shape).along(axis, at, 0).start, inner(p)) for at, p in pieces]
        return assemble(array.shape, draw(st.permutations(tiles)))
    if kind == "reshape":
        rows = draw(st.sampled_from([n for n in range(1, 9) if array.size % n == 0]))
        return reshape(inner(array.reshape(rows, -1) if rows > 1 else array.ravel()), array.shape)
    if kind == "window":
        margins = [(draw(st.integers(0, 2)), draw(st.integers(0, 2))) for _ in array.shape]
        return inner(np.pad(array, margins)).crop(Box(tuple(a for a, _ in margins), array.shape))
    if kind == "transpose":
        order = tuple(draw(st.permutations(range(array.ndim))))
        return Permute(F32, array.shape, inner(array.transpose(np.argsort(order))), order)
    if kind == "shuffle":
        group = draw(st.sampled_from([n for n in range(1, 12) if len(array) % n == 0]))
        order = draw(st.permutations(range(group)))
        before = array.reshape(-1, group, *array.shape[1:])[:, np.argsort(order)]
        return Shuffle(F32, array.shape, inner(before.reshape(array.shape)), tuple(order))
    if kind == "sum":
        return weighted_sum([(1, inner(array * 2 - 6)), (3, inner(np.full_like(array, 2)))], 2)
    if kind == "replicas":
        return replicated([inner(array), inner(array)])
    return stored(draw, array, path)


def read(node, box, reader, transposed=False):
    out = np.zeros(box.shape[::-1], "<u4").T if transposed else np.zeros(box.shape, "<u4")
    node.read(box, out, reader)
    return out.view(np.float32)


@settings(max_examples=600)
@given(st.data(), shapes, st.sampled_from([16, 40, 256, 2**20]), st.sampled_from([4, 64, 2**20]))
def test_any_box_of_any_recipe_equals_numpy(data, shape, slab, skip):
    array = np.arange(prod(shape), dtype=np.float32).reshape(shape)
    with tempfile.TemporaryDirectory() as folder, WorkerPool(1) as pool:
        node = recipe(data.draw, array, Path(folder) / "data")
        node = load_node(json.loads(json.dumps(node.encode())))
        budget = Budget(data.draw(st.sampled_from([0, 64, 2**20])), folder)
        box, reader = box_in(data.draw, shape), Reader(slab, skip=skip, budget=budget)
        got = read(node, box, reader, transposed=data.draw(st.booleans()))
        np.testing.assert_array_equal(got, array[box.slices])
        cropped = read(node.crop(box), Box.whole(box.shape), reader)
        np.testing.assert_array_equal(cropped, array[box.slices])
        settle(reader.crc_tracker.unsettled(), pool)


@settings(max_examples=300)
@given(st.data(), shapes)
def test_the_extents_of_a_whole_tensor_are_all_that_it_reads(data, shape):
    array = np.arange(prod(shape), dtype=np.float32).reshape(shape)
    with tempfile.TemporaryDirectory() as folder:
        node = recipe(data.draw, array, path := Path(folder) / "data")
        content, kept = path.read_bytes(), bytearray(b"?" * path.stat().st_size)
        for _, offset, size, _ in node.extents(Box.whole(shape)):
            kept[offset : offset + size] = content[offset : offset + size]
        path.write_bytes(kept)
        np.testing.assert_array_equal(read(node, Box.whole(shape), Reader()), array)


@settings(max_examples=150)
@given(st.data(), shapes, st.sampled_from([16, 2**20]), st.sampled_from([4, 2**20]))
def test_a_flipped_bit_is_found_however_the_blob_is_read(data, shape, slab, skip):
    with tempfile.TemporaryDirectory() as folder, WorkerPool(1) as pool:
        path = Path(folder) / "data"
        node = stored(data.draw, np.ones(shape, np.float32), path)
        content = bytearray(path.read_bytes())
        content[node.blob.offset + data.draw(st.integers(0, node.blob.size - 1))] ^= 4
        path.write_bytes(content)
        reader = Reader(slab, skip=skip)
        with pytest.raises(SourceError, match="corrupt"):
            for _ in range(data.draw(st.integers(1, 3))):
                read(node, box_in(data.draw, shape), reader)
            settle(reader.crc_tracker.unsettled(), pool)


@given(st.data(), st.integers(1, 6), st.integers(1, 3), st.integers(1, 6))
def test_product_equals_matmul(data, rows, rank, columns):
    left = np.arange(rows * rank, dtype=np.float32).reshape(rows, rank)
    right = np.arange(rank * columns, dtype=np.float32).reshape(rank, columns) - 3
    with tempfile.TemporaryDirectory() as folder:
        factors = [recipe(data.draw, a, Path(folder) / "data", 1) for a in (left, right)]
        box = box_in(data.draw, (rows, columns))
        got = read(Product(F32, (rows, columns), *factors), box, Reader(64))
    np.testing.assert_array_equal(got, (left @ right)[box.slices])


@given(st.data(), shapes)
def test_range_boxes_are_the_range_in_order(data, shape):
    array = np.arange(prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, array.size))
    stop = data.draw(st.integers(start, array.size))
    got = [n for box in range_boxes(shape, start, stop) for n in array[box.slices].ravel()]
    assert got == list(range(start, stop))


@settings(max_examples=300)
@given(st.data(), shapes)
def test_coverage_agrees_with_counting(data, shape):
    boxes = [box_in(data.draw, shape) for _ in range(data.draw(st.integers(0, 2)))]
    if data.draw(st.booleans()):
        cut = data.draw(st.integers(0, prod(shape)))
        boxes += [*range_boxes(shape, 0, cut), *range_boxes(shape, cut, prod(shape))]
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[box.slices] += 1
    wrong = [index for index in np.ndindex(shape) if counts[index] != 1]
    assert first_miscovered(shape, boxes) == ((wrong[0], counts[wrong[0]]) if wrong else None)
