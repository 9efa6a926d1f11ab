"""`quant_method: bitsandbytes`, which is copied and checked, but not dequantized.

In 8 bits:

    X.weight  int8  [rows, columns]
    X.SCB           [rows]

In 4 bits:

    X.weight                               [rows * columns / 2, 1] if it is stored as bytes
    X.weight.absmax                        one per block of the flattened weight
    X.weight.nested_absmax                 one per block of `absmax`, if that is quantized too
    X.weight.quant_state.bitsandbytes__*   JSON with the weight's shape and the block sizes
"""

import json
from math import prod

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import ceil_div, matrix_shape, read_small, word_count
from ckptcore.quantization.scheme import Misfit, QuantizedWeight, Scheme
from ckptcore.quantization.settings import read_count
from ckptcore.tensors.boxes import Shape

_STATE = "weight.quant_state.bitsandbytes__"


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


SCHEME = Scheme(method="bitsandbytes", plain_shape=_plain_shape, code_endings=("weight",))
