"""Layouts and recipes as lines of JSON, so that a plan is data and can be read as a stream."""

import json
import sys
from base64 import b64decode, b64encode
from typing import Any

from ckptcore.containers.dcp_item import Archived
from ckptcore.containers.layout import RawBytes, Section, TensorBytes
from ckptcore.tensors.boxes import Box, Region
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.compute import Compute, Product
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import Replicated, Reshape, Shuffle, Tiled, Transpose, Window

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def line(value: object) -> bytes:
    return _encode(value).encode() + b"\n"


def dump_section(section: Section) -> bytes:
    if isinstance(section, RawBytes):
        return line([b64encode(section.data).decode(), section.crcs])
    return line([section.name, dump_node(section.node), section.region])


def load_section(text: bytes) -> Section:
    fields = json.loads(text)
    if len(fields) == 2:
        return RawBytes(b64decode(fields[0]), tuple(map(tuple, fields[1])))
    name, node, region = fields
    if region:
        (start, shape), flat = region
        region = Region(Box(tuple(start), tuple(shape)), flat and tuple(flat))
    return TensorBytes(name, load_node(node), region)


def dump_node(node: Node) -> list[Any]:
    """Of replicas only the first is kept: dedup has compared them before anyone writes."""
    fields: tuple[Any, ...]
    match node:
        case Archived():
            fields = node.url, node.offset, node.length, node.zstd
        case Stored():
            fields = node.blob, node.first, node.strides
        case Replicated():
            return dump_node(node.inner)
        case Tiled():
            fields = [(at, dump_node(tile)) for at, tile in node.tiles], node.axis, node.longest
        case Window():
            fields = dump_node(node.inner), node.start
        case Shuffle():
            fields = dump_node(node.inner), node.order
        case Compute():
            fields = [(weight, dump_node(term)) for weight, term in node.terms], node.divisor
        case _:
            fields = tuple(map(dump_node, node.children))
    return [type(node).__name__, node.dtype.name, node.shape, *fields]


def load_node(fields: list[Any]) -> Node:
    dtype, shape = BY_NAME[fields[1]], tuple(fields[2])
    match fields[0], fields[3:]:
        case "Archived", [url, offset, length, zstd]:
            return Archived(dtype, shape, sys.intern(url), offset, length, zstd)
        case "Stored", [blob, first, strides]:
            return Stored(dtype, shape, Blob(*blob), first, tuple(strides))
        case "Tiled", [tiles, axis, longest]:
            loaded = tuple((tuple(at), load_node(tile)) for at, tile in tiles)
            return Tiled(dtype, shape, loaded, axis, longest)
        case "Window", [inner, start]:
            return Window(dtype, shape, load_node(inner), tuple(start))
        case "Shuffle", [inner, order]:
            return Shuffle(dtype, shape, load_node(inner), tuple(order))
        case "Compute", [terms, divisor]:
            return Compute(dtype, shape, tuple((w, load_node(term)) for w, term in terms), divisor)
        case "Reshape", [inner]:
            return Reshape(dtype, shape, load_node(inner))
        case "Transpose", [inner]:
            return Transpose(dtype, shape, load_node(inner))
        case "Product", [left, right]:
            return Product(dtype, shape, load_node(left), load_node(right))
    raise ValueError(f"a plan holds the unknown node {fields[0]}")
