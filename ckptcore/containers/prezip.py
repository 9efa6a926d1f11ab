"""Reads the format that `torch.save` wrote before its zip format.

A file has five pickles, and then each storage after its length. The format has no CRCs.
"""

import io
import pickletools
from itertools import pairwise
from typing import Any

from ckptcore.containers import torch_objects
from ckptcore.containers.pickle import unpickle
from ckptcore.containers.torch_objects import Storage
from ckptcore.errors import Unsupported, expect, parsing
from ckptcore.storage.base import File
from ckptcore.tensors.boxes import as_shape
from ckptcore.tensors.checksums import Blob
from ckptcore.util.sizes import KiB, MiB, format_size

MAX_PICKLES = 64 * MiB
_MAGIC = 0x1950A86A20F9469CFC6C
_LENGTH = 8  # bytes before a storage


def is_start(head: bytes) -> bool:
    return _MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%d" % _MAGIC)


def load(file: File, size: int) -> Any:
    """Load the saved object, with a `Stored` for each tensor."""
    with parsing(file.url):
        pickles = _pickles(file, size)
        _, _, system, main, keys = pickles
        if not unpickle.loads(system, {})["little_endian"]:
            raise Unsupported("it was saved big-endian")
        # The main pickle is read twice: first for the storages' sizes, which give their offsets.
        sizes: dict[str, int] = {}
        offsets: dict[str, int] = {}

        def storage(key: tuple[Any, ...]) -> Any:
            if key[0] == "module":  # a class, with its source code
                return key[1]
            dtype, name = torch_objects.storage_dtype(key[1]), expect(key[2], str)
            whole = sizes.setdefault(name, as_shape([key[4]])[0] * dtype.size)
            first, count = as_shape(key[5][1:]) if len(key) > 5 and key[5] else (0, key[4])
            if (first + count) * dtype.size > whole:
                raise ValueError("a view reaches past the end of its storage")
            start = offsets.get(name, 0) + first * dtype.size
            return Storage(dtype, Blob(file.url, start, count * dtype.size))

        torch_objects.loads(main, storage)
        end = sum(map(len, pickles))
        for name in unpickle.loads(keys, {}):
            offsets[name], end = end + _LENGTH, end + _LENGTH + sizes[name]
        if end > size:
            raise file.cut_short(end)
        if end < size or offsets.keys() != sizes.keys():
            raise ValueError("its storages are not those of its pickle")
        return torch_objects.loads(main, storage)


def _pickles(file: File, size: int) -> list[bytes]:
    """Read the five pickles. Their lengths are not stored, so ever longer prefixes are tried."""
    length = 256 * KiB
    while True:
        stream = io.BytesIO(data := file.read(0, min(length, size)))
        ends = [0]
        try:
            for _ in range(5):
                ends.append(max(at or 0 for _, _, at in pickletools.genops(stream)) + 1)
            return [data[start:stop] for start, stop in pairwise(ends)]
        except ValueError:
            if stream.tell() < len(data):
                raise
        if length >= size:
            raise file.cut_short(size + 1)
        if length >= MAX_PICKLES:
            raise Unsupported(f"its pickles are past the limit of {format_size(MAX_PICKLES)}")
        length *= 4
