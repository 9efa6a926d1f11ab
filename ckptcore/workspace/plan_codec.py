"""Encodes layouts and recipes as lines of JSON, so that a plan can be read as a stream."""

import json
from base64 import b64decode, b64encode
from typing import Any

from ckptcore.containers.dcp_item import Archived
from ckptcore.containers.layout import RawBytes, Section, TensorBytes
from ckptcore.tensors.boxes import Box, Region
from ckptcore.tensors.compute import Compute, Product, Rescaled
from ckptcore.tensors.dequantized import Nibbles, Scaled
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.node import Fill, Node, Window
from ckptcore.tensors.quantized import Quantized, Scales
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import Permute, Reshape, Shuffle, Tiled

_KINDS = (
    Archived,
    Compute,
    Fill,
    Nibbles,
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
    Window,
)
_NODES: dict[str, type[Node]] = {kind.__name__: kind for kind in _KINDS}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def line(value: object) -> bytes:
    return _encode(value).encode() + b"\n"


def dump_section(section: Section) -> bytes:
    if isinstance(section, RawBytes):
        return line([b64encode(section.data).decode(), section.crcs])
    return line([section.name, section.node.encode(), section.region])


def load_section(text: bytes) -> Section:
    fields = json.loads(text)
    if len(fields) == 2:
        return RawBytes(b64decode(fields[0]), tuple(map(tuple, fields[1])))
    name, node, region = fields
    if region:
        (start, shape), flat = region
        region = Region(Box(tuple(start), tuple(shape)), flat and tuple(flat))
    return TensorBytes(name, load_node(node), region)


def load_node(encoded: list[Any]) -> Node:
    """The inverse of `Node.encode`."""
    name, dtype, shape, *fields = encoded
    kind = _NODES[name]
    return kind(BY_NAME[dtype], tuple(shape), *kind.decode_fields(fields, load_node))
