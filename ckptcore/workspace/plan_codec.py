"""Encodes layouts and recipes as lines of JSON, so that a plan can be read as a stream."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ckptcore.containers.chunks import FEWEST, Chunks, as_chunks
from ckptcore.containers.copies import Copies
from ckptcore.containers.dcp_item import Archived
from ckptcore.containers.layout import RawBytes, Section, SmallTensors, TensorBytes, TensorFrame
from ckptcore.tensors.boxes import Box, Region
from ckptcore.tensors.compute import Compute, Product, Rescaled
from ckptcore.tensors.dequantized import Scaled, TwoLevel
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.node import Constant, Fill, Node, Window
from ckptcore.tensors.quantized import GlobalScale, Quantized, Scales
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.unpacked import Gathered, Unpacked
from ckptcore.tensors.views import Permute, Reshape, Shuffle, Tiled
from ckptcore.util.packing import pack, pack_texts, unpack, unpack_texts
from ckptcore.util.sizes import MiB

_KINDS = (
    Archived,
    Chunks,
    Compute,
    Constant,
    Fill,
    Gathered,
    GlobalScale,
    Permute,
    Product,
    Quantized,
    Rescaled,
    Reshape,
    Scaled,
    Scales,
    Shuffle,
    Stored,
    Tiled,
    TwoLevel,
    Unpacked,
    Window,
)
_NODES: dict[str, type[Node]] = {kind.__name__: kind for kind in _KINDS}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def line(value: object) -> bytes:
    return _encode(value).encode() + b"\n"


def dump_section(section: Section) -> Iterator[bytes]:
    """Encode a section as one line. Long literal bytes become several sections."""
    if isinstance(section, SmallTensors):
        yield line(_encode_small(section))
    elif isinstance(section, TensorBytes):
        node = section.node
        if isinstance(node, Tiled) and len(node.tiles) >= FEWEST:
            node = as_chunks(node) or node
        yield line([section.name, node.encode(), section.region])
    elif section.crcs:
        yield line(_encode_raw(section))
    else:
        for at in range(0, section.nbytes, MiB):
            yield line(_encode_raw(RawBytes(section.data[at : at + MiB])))


def load_section(text: bytes) -> Section:
    fields = json.loads(text)
    if isinstance(fields, dict):
        return _decode_small(fields)
    if len(fields) == 2:
        return _decode_raw(fields)
    name, node, region = fields
    if region:
        (start, shape), flat = region
        region = Region(Box(tuple(start), tuple(shape)), flat and tuple(flat))
    return TensorBytes(name, load_node(node), region)


def _encode_raw(raw: RawBytes) -> list[Any]:
    return [pack(raw.data), raw.crcs]


def _decode_raw(fields: list[Any]) -> RawBytes:
    return RawBytes(unpack(fields[0]), tuple(map(tuple, fields[1])))


def _encode_small(run: SmallTensors) -> dict[str, Any]:
    return {
        "frames": _pack_frames(run.frames),
        "numbers": run.frame_numbers,
        "names": pack_texts(tuple(run.names)),
        "starts": run.starts,
        "copies": run.copies.encode(),
        "nodes": [(number, node.encode()) for number, node in run.nodes.items()],
    }


def _decode_small(fields: dict[str, Any]) -> SmallTensors:
    return SmallTensors(
        frames=_unpack_frames(fields["frames"]),
        frame_numbers=fields["numbers"],
        names=unpack_texts(fields["names"]),
        starts=list(map(tuple, fields["starts"])),
        copies=Copies.decode(fields["copies"]),
        nodes={number: load_node(node) for number, node in fields["nodes"]},
    )


@lru_cache(16)  # the ranks' files mostly have the same frames
def _pack_frames(frames: tuple[TensorFrame, ...]) -> str:
    return pack(line([(*f[:3], pack(f.head), _encode_raw(f.tail)) for f in frames]))


@lru_cache(16)
def _unpack_frames(text: str) -> tuple[TensorFrame, ...]:
    return tuple(
        TensorFrame(dtype, tuple(shape), size, unpack(head), _decode_raw(tail))
        for dtype, shape, size, head, tail in json.loads(unpack(text))
    )


def load_node(encoded: list[Any]) -> Node:
    """The inverse of `Node.encode`."""
    name, dtype, shape, *fields = encoded
    kind = _NODES[name]
    return kind(BY_NAME[dtype], tuple(shape), *kind.decode_fields(fields, load_node))
