"""The quantized formats that are read: what each one's config says, and what its tensors mean.

Each reader takes the tensors that it understands out of a dict, and gives the weights that they
stand for. Whatever still looks quantized afterwards is refused.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import SourceError, some
from ckptcore.quantization import detect
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.compute import can_compute
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dequantized import Codes, Scaled, block_counts, nibbles
from ckptcore.tensors.dtypes import BF16, E8M0, U8
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.views import reshape

Stored = dict[str, Node]
Weights = Iterator[tuple[str, Node]]

_FLOAT8: dict[str, Codes] = {"float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}
_OF_ACTIVATIONS = re.compile(r"[._](input|output|activation)_(scale|zero_point)$")
_OF_CACHE = re.compile(r"attn\.(\w+\.)?(q|k|v|kv|prob_output)_(scale|zero_point)$")
_MXFP4 = re.compile(r"(.*experts\.(gate_up|down)_proj)_blocks")
_WHOLE = 2**62  # the side of a block that spans its dim


class _Unknown(Exception):
    """A scheme, or a variant of one, that is not read."""


def dequantized(tensors: Mapping[str, Node], config: Config, url: str) -> Stored:
    """With bf16 weights in place of the quantized ones, and without any scale."""
    method, rest = detect.method(config), dict(tensors)
    if method is None:
        raise SourceError(
            f"{url} is quantized ({some(detect.marks(tensors), 3)}), but no config.json with "
            f"a {detect.KEY} says how. Give the quantized model's own with --assets."
        )
    try:
        if method not in _READERS:
            raise _Unknown(method or "a method without a name")
        weights = dict(_READERS[method](rest, detect.settings(config)))
    except _Unknown as unknown:
        raise SourceError(
            f"{url} is quantized with {unknown}, which ckptflow cannot dequantize. It reads fp8, "
            "compressed-tensors' fp8 and packed int4, and gpt-oss's MXFP4."
        ) from None
    layers = {name.removesuffix(".weight") for name in (*weights, *rest)}
    rest = {name: node for name, node in rest.items() if not _scales_activations(name, layers)}
    stems = {name.removesuffix(".weight") for name in weights}
    beside = [n for n in rest if n.rpartition(".")[0] in stems and not n.endswith(".bias")]
    odd = *detect.marks(rest), *detect.lack_scales(rest)
    if left := [*odd, *beside, *(rest.keys() & weights)]:
        raise SourceError(
            f"{url} has {some(dict.fromkeys(left), 3)}, which {method} as its config.json gives it "
            "does not explain: a weight lacks its scale or a scale its weight, or this is a "
            "variant that is not read."
        )
    return rest | weights


def _scales_activations(name: str, layers: set[str]) -> bool:
    """Only beside a weight: a model's own parameter may have such a name too."""
    found = _OF_ACTIVATIONS.search(name)
    return bool((found and name[: found.start()] in layers) or _OF_CACHE.search(name))


def _fp8(tensors: Stored, settings: Config) -> Weights:
    _allow(settings, "expert_dtype", None, "fp8")
    _allow(settings, "scale_fmt", None, "float", "ue8m0")
    stated = settings.get("weight_block_size")
    block = _sides(stated, "weight_block_size") if stated else (_WHOLE, _WHOLE)
    for name in [name for name, node in tensors.items() if node.dtype.name in _FLOAT8]:
        endings = ("_scale_inv",) if stated else ("_scale_inv", "_scale")
        if key := next((name + end for end in endings if name + end in tensors), None):
            values, scales = tensors.pop(name), tensors.pop(key)
            if len(values.shape) == 3 and not (stated and values.shape[1] % (2 * block[0]) == 0):
                _require_unfused(name)
            exponents = scales.dtype is U8 and settings.get("scale_fmt") == "ue8m0"
            sides = (1,) * (len(values.shape) - 2) + block
            yield (
                name,
                _scaled(name, _FLOAT8[values.dtype.name], [sides], values, scales, exponents),
            )


def _require_unfused(name: str) -> None:
    if "gate_up" in name:  # it may have been fused before it was quantized, or after
        raise _Unknown(f"fp8 blocks that may span both halves of {name}")


class _Group(NamedTuple):
    """One of compressed-tensors' `config_groups`."""

    is_packed: bool
    is_symmetric: bool
    block: Shape


def _compressed_tensors(tensors: Stored, settings: Config) -> Weights:
    groups = _groups(settings)
    lengths: dict[tuple[str, Shape], Shape] = {}
    for key in [name for name in tensors if name.endswith(".weight_scale")]:
        name = key.removesuffix("_scale")
        if f"{name}_g_idx" in tensors:
            raise _Unknown(f"reordered groups ({name}_g_idx)")
        if is_packed := {f"{name}_packed", f"{name}_shape"} <= tensors.keys():
            words, stated = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_shape")
            # One is read for all that are alike, since a model may have 70,000.
            if (kind := (skeleton(name), words.shape)) not in lengths:
                lengths[kind] = _integers(stated)
            values = _unpacked(f"{name}_packed", words, 1, lengths[kind])
        elif name in tensors and tensors[name].dtype.name in _FLOAT8:
            values = tensors.pop(name)
        else:
            continue
        scales, points = tensors.pop(key), tensors.pop(f"{name}_zero_point", None)
        alike = [g for g in groups if g.is_packed == is_packed and (g.is_symmetric or points)]
        codes = "int4" if is_packed else _FLOAT8[values.dtype.name]
        node = _scaled(name, codes, [group.block for group in alike], values, scales)
        if points and not all(group.is_symmetric for group in alike):
            zeros = _unpacked(f"{name}_zero_point", points, 0, node.scales.shape)
            node = Scaled(BF16, node.shape, codes, node.block, values, node.scales, zeros)
        yield name, node


def _groups(settings: Config) -> list[_Group]:
    formats = ("float-quantized", "naive-quantized", "pack-quantized")
    _allow(settings, "format", *formats, "mixed-precision")
    _allow(settings, "transform_config", None, {})
    _allow(_table(settings, "sparsity_config"), "format", None, "dense")
    groups, listed = [], _table(settings, "config_groups")
    for group in (_table(listed, name) for name in listed):
        _allow(group, "format", None, *formats)
        if weights := _table(group, "weights"):
            is_packed = weights.get("type", "int") == "int"
            _allow(weights, "num_bits", 4 if is_packed else 8)
            _allow(weights, "symmetric", None, True, *([False] if is_packed else []))
            _allow(weights, "actorder", None, False, "weight", "static")
            _allow(weights, "strategy", "tensor", "channel", "group", "block")
            groups.append(_Group(is_packed, weights.get("symmetric", True), _block_of(weights)))
    return groups


def _block_of(weights: Config) -> Shape:
    match weights["strategy"]:
        case "block":
            return _sides(weights.get("block_structure"), "block_structure")
        case "group":
            return _sides([1, weights.get("group_size")], "group_size")
        case strategy:
            return (1 if strategy == "channel" else _WHOLE), _WHOLE


def _mxfp4(tensors: Stored, settings: Config) -> Weights:
    for found in filter(None, map(_MXFP4.fullmatch, list(tensors))):
        name, blocks = found[1], tensors[found[0]]
        if f"{name}_scales" in tensors and blocks.dtype is U8 and blocks.shape[3:] == (16,):
            experts, rows, groups, _ = tensors.pop(found[0]).shape
            values = nibbles(reshape(blocks, (experts, rows, groups * 16)), 2, groups * 32)
            scales = tensors.pop(f"{name}_scales")
            node = _scaled(name, "float4", [(1, 1, 32)], values, scales, scales.dtype is U8)
            yield name, transpose(node, 1, 2)  # the plain model has the inputs first


_READERS: dict[str, Callable[[Stored, Config], Weights]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}


def _scaled(
    name: str,
    codes: Codes,
    blocks: list[Shape],
    values: Node,
    scales: Node,
    exponents: bool = False,
) -> Scaled:
    """Of the `blocks` that the config has, exactly one must give the scales' shape."""
    if not (can_compute(scales) or exponents or scales.dtype is E8M0):
        raise _Unknown(f"scales of {scales.dtype} ({name})")
    shape = values.shape
    possible = {tuple(map(min, b, shape)) for b in blocks if len(b) == len(shape) and values.numel}
    fitting = [
        block
        for block in possible
        if [n for n in block_counts(shape, block) if n != 1] == [n for n in scales.shape if n != 1]
    ]
    if len(fitting) != 1:
        raise SourceError(
            f"Tensor {name} is {list(shape)} and has {list(scales.shape)} scales, but config.json "
            f"gives it blocks of {some(str(list(b)) for b in possible) or 'no size'}, or zero "
            "points that it lacks. The config is another model's, or a file is missing."
        )
    scales = reshape(scales, block_counts(shape, fitting[0]))
    return Scaled(BF16, shape, codes, fitting[0], values, scales)


def _unpacked(name: str, words: Node, axis: int, shape: Shape) -> Node:
    fits = len(shape) == 2 and words.shape == block_counts(shape, (1, 8) if axis else (8, 1))
    if not fits or words.dtype.name != "int32":
        raise SourceError(
            f"Tensor {name} is {words.dtype} {list(words.shape)}, which is not {list(shape)} "
            "packed in 4 bits."
        )
    return nibbles(words, axis, shape[axis])


def _integers(node: Node) -> Shape:
    if node.shape != (2,):
        return ()
    node.read(Box.whole(node.shape), out := np.empty(node.shape, node.dtype.carrier), Reader())
    return tuple(out.tolist())


def _allow(settings: Config, key: str, *values: Any) -> None:
    if settings.get(key) not in values:
        raise _Unknown(f"{key} = {str(settings.get(key))[:60]}")


def _table(settings: Config, key: str) -> Config:
    if not isinstance(found := settings.get(key) or {}, dict):
        raise _Unknown(f"{key} = {str(found)[:60]}")
    return found


def _sides(stated: Any, key: str) -> Shape:
    is_pair = isinstance(stated, list) and len(stated) == 2
    if not (is_pair and all(type(side) is int and side > 0 for side in stated)):
        raise _Unknown(f"{key} = {str(stated)[:60]}")
    return tuple(stated)
