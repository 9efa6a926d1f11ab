"""Reads a safetensors header into recipes, and lays out a safetensors file from recipes."""

import json
import struct
from collections.abc import Mapping, Sequence
from math import gcd
from typing import Any, NamedTuple

from ckptcore.containers.documents import unique
from ckptcore.containers.layout import RawBytes, Section, TensorBytes
from ckptcore.errors import OptionError, SourceError, concerning, parsing
from ckptcore.storage import store
from ckptcore.storage.base import Entry
from ckptcore.tensors.boxes import as_shape
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import BY_CODE, F4_PAIR, DType
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import Quantized, Scales
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import without_reshape

MAX_HEADER = 100_000_000  # the official library's limit
_SCALES_IN_BATCH = 2**21


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, Any]


def load(entry: Entry, offset: int = 0) -> Header:
    """Load the safetensors data that runs from `offset` to the end of a file."""
    file = store(entry.url).open(entry.url)
    with parsing(entry.url):
        prefix = file.read(offset, 8)
        (length,) = struct.unpack("<Q", prefix)
        if length > MAX_HEADER:
            raise _diagnose(entry.url, prefix)
        start = offset + 8 + length
        if start > entry.size:
            raise file.cut_short(start)
        header = json.loads(file.read(offset + 8, length), object_pairs_hook=unique)
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {name: _tensor(name, info, entry.url, start) for name, info in header.items()}
        end = start
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].blob):
            if tensor.blob.offset != end:
                raise ValueError(f"tensor {name} overlaps the one before it, or leaves a gap")
            end += tensor.blob.size
            if end > entry.size:
                with concerning(f"Tensor {name}"):
                    raise file.cut_short(end)
        if end != entry.size:
            raise ValueError(f"{entry.size - end} bytes follow the last tensor")
    return Header(tensors, metadata)


def _diagnose(url: str, prefix: bytes) -> SourceError:
    """Say what a file is, given that its first bytes are no length of a safetensors header."""
    reason, remedy = f"its header would be past the limit of {MAX_HEADER:,} bytes", ""
    if prefix == b"version ":
        reason, remedy = "it is a Git LFS pointer", "Fetch the file with `git lfs pull`."
    elif prefix.startswith(b"PK\x03\x04"):
        reason = "it begins with a zip, as it does when a non-tensor value was saved with it"
    return SourceError(f"{url} is no safetensors file: {reason}.", remedy)


def _tensor(name: str, info: dict[str, Any], url: str, base: int) -> Stored:
    if info["dtype"] not in BY_CODE:
        raise SourceError(f"Tensor {name} in {url} has the unsupported dtype {info['dtype']}.")
    start, stop = as_shape(info["data_offsets"])
    blob = Blob(url, base + start, stop - start)
    dtype, shape = BY_CODE[info["dtype"]], as_shape(info["shape"])
    if dtype is F4_PAIR:
        if shape[-1] % 2:
            raise ValueError(f"tensor {name} has rows that end in the middle of a byte")
        shape = *shape[:-1], shape[-1] // 2
    tensor = Stored.dense(dtype, shape, blob)
    if tensor.nbytes != blob.size:
        raise ValueError(f"tensor {name} has {blob.size} bytes, which do not fit its shape")
    return tensor


def header_shape(dtype: DType, shape: Sequence[int]) -> list[int]:
    """A tensor's shape in a header. The format counts 4-bit numbers, where torch counts pairs."""
    return [*shape[:-1], 2 * shape[-1]] if dtype is F4_PAIR else list(shape)


def _in_file_order(tensors: Mapping[str, Node]) -> list[tuple[str, Node]]:
    """Sort wide dtypes first, which aligns every tensor without the gaps that the format bans.

    Quantized codes sort as early as their size allows. Their scales come later, and reuse what
    computing the codes has found. Many scales follow their codes in batches, to bound that memory.
    """
    keys, waiting = {}, 0
    for name, node in tensors.items():
        part = without_reshape(node)
        is_scales = isinstance(part, Scales)
        is_batched = isinstance(part, Scales) and part.encoding.has_groups
        alignment = gcd(node.nbytes, 4) if is_batched or isinstance(part, Quantized) else 0
        keys[name] = -(alignment or node.dtype.size), waiting // _SCALES_IN_BATCH, is_scales
        waiting += node.numel if is_batched else 0
    return sorted(tensors.items(), key=lambda item: keys[item[0]])


def save(tensors: Mapping[str, Node]) -> list[Section]:
    ordered = _in_file_order(tensors)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, node in ordered:
        if node.dtype.code is None or name in header:
            raise OptionError(f"safetensors cannot hold {name} ({node.dtype}).", "Pass --to dcp.")
        span = [offset, offset + node.nbytes]
        header[name] = {
            "dtype": node.dtype.code,
            "shape": header_shape(node.dtype, node.shape),
            "data_offsets": span,
        }
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise OptionError("Too many tensors for one safetensors file.", "Lower --max-shard-size.")
    contents = [TensorBytes.whole(name, node) for name, node in ordered]
    return [RawBytes(struct.pack("<Q", len(text)) + text), *contents]
