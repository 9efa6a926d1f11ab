"""`quant_method: bitsandbytes`, which is read in 4 bits and only checked in 8.

In 8 bits:

    X.weight  int8  [rows, columns]
    X.SCB           [rows]

In 4 bits:

    X.weight                               [rows * columns / 2, 1] if it is stored as bytes
    X.weight.absmax                        one per block of the flattened weight
    X.weight.quant_map                     the value of each code
    X.weight.nested_quant_map              the value of each code in `absmax`, if it has codes
    X.weight.nested_absmax                 one per block of `absmax`, if that is quantized too
    X.weight.quant_state.bitsandbytes__*   JSON with the weight's shape and the block sizes
"""

import json
from dataclasses import replace
from math import prod

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import (
    apply_scales,
    ceil_div,
    matrix_shape,
    read_small,
    word_count,
)
from ckptcore.quantization.scheme import (
    Misfit,
    PlainWeights,
    QuantizedWeight,
    Scheme,
    Stored,
    UnknownVariant,
    take_weights,
)
from ckptcore.quantization.settings import read_count
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.compute import Compute
from ckptcore.tensors.dtypes import F32, U8
from ckptcore.tensors.node import Node
from ckptcore.tensors.unpacked import unpack
from ckptcore.tensors.views import reshape

_STATE = "weight.quant_state.bitsandbytes__"
_PARTS = (
    *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
    *(f"{_STATE}nf4", f"{_STATE}fp4"),
)


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    if any(part.startswith("weight.") for part in weight.parts):
        return _shape_in_4_bits(weight)
    rows, columns = matrix_shape(weight)
    weight.require("SCB")
    weight.check_part("SCB", (rows,))
    return rows, columns


def _shape_in_4_bits(weight: QuantizedWeight) -> Shape:
    state, shape = _read_state(weight)
    if weight.codes.numel != word_count(prod(shape), 4, weight.codes):
        raise Misfit(f"it is not {list(shape)} packed in 4 bits")
    blocks = ceil_div(prod(shape), read_count(state, "blocksize"))
    counts = {"weight.absmax": blocks}
    if "nested_blocksize" in state:
        counts["weight.nested_absmax"] = ceil_div(blocks, read_count(state, "nested_blocksize"))
    for part, count in counts.items():
        weight.require(part)
        weight.check_part(part, (count,))
    return shape


def _read_state(weight: QuantizedWeight) -> tuple[Config, Shape]:
    part = next((part for part in weight.parts if part.startswith(_STATE)), "weight.quant_state")
    try:
        state = json.loads(read_small(weight.require(part)).tobytes())
        return state, tuple(map(int, state["shape"]))
    except (ValueError, KeyError, TypeError):
        raise Misfit(f"its {part} is damaged") from None


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    if any(name.endswith(".SCB") for name in tensors):
        raise UnknownVariant("bitsandbytes in 8 bits")
    for weight in take_weights(tensors, "weight", _PARTS):
        with weight.named_in_errors():
            shape, (state, _) = _shape_in_4_bits(weight), _read_state(weight)
        words, count = reshape(weight.codes, (weight.codes.numel,)), prod(shape)
        order = tuple(field ^ 1 for field in range(2 * words.dtype.size))  # the high half first
        meanings, block = _read_map(weight, "weight.quant_map", 16), read_count(state, "blocksize")
        codes, scales = unpack(words, 0, count, order), _absolute_maxima(weight, state)
        flat = apply_scales(weight.name, meanings, [(block,)], codes, scales)
        yield weight.name, reshape(flat, shape)


def _absolute_maxima(weight: QuantizedWeight, state: Config) -> Node:
    stored = weight.parts["weight.absmax"]
    if "nested_blocksize" not in state:
        return stored
    if stored.dtype is not U8 or not isinstance(offset := state.get("nested_offset"), float):
        raise Misfit(f"the absmax of {weight.name} is not quantized as its quant_state says")
    meanings = _read_map(weight, "weight.nested_quant_map", 256)
    block, scales = (read_count(state, "nested_blocksize"),), weight.parts["weight.nested_absmax"]
    centered = apply_scales(weight.name, meanings, [block], stored, scales)
    return Compute(F32, stored.shape, ((1.0, replace(centered, dtype=F32)),), offset=offset)


def _read_map(weight: QuantizedWeight, part: str, count: int) -> tuple[float, ...]:
    if (table := weight.require(part)).shape != (count,) or table.dtype is not F32:
        raise Misfit(f"the {part} of {weight.name} is not {count} numbers in fp32")
    return tuple(read_small(table).view("<f4").tolist())


SCHEME = Scheme(
    method="bitsandbytes", plain_shape=_plain_shape, read=_read, code_endings=("weight",)
)
