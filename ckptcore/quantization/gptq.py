"""`quant_method: gptq`, which is copied and checked, but not dequantized.

X.qweight  int32  [inputs * bits / 32, outputs]
X.scales          [groups, outputs]
X.qzeros   int32  [groups, outputs * bits / 32]
X.g_idx    int32  [inputs], which older writers leave out
"""

from contextlib import suppress
from math import prod

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import ceil_div, matrix_shape, word_count
from ckptcore.quantization.scheme import Misfit, QuantizedWeight, Scheme
from ckptcore.quantization.settings import read_count, read_group_size, read_table, require_one_of
from ckptcore.tensors.boxes import Shape


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    weight.require("scales")
    weight.require("qzeros")
    for key in ("checkpoint_format", "format"):
        require_one_of(settings, key, None, "gptq", "gptq_v2")
    # `dynamic` gives some modules other bits or groups. The tensors show which modules those are.
    for override in read_table(settings, "dynamic").values():
        if isinstance(override, dict) and override:
            with suppress(Misfit):
                return _shape_under(weight, {**settings, **override})
    return _shape_under(weight, settings)


def _shape_under(weight: QuantizedWeight, settings: Config) -> Shape:
    bits, (words, outputs) = read_count(settings, "bits"), matrix_shape(weight)
    order = weight.parts.get("g_idx")
    inputs = prod(order.shape) if order else words * 8 * weight.codes.dtype.size // bits
    if words != word_count(inputs, bits, weight.codes):
        raise Misfit(f"it does not hold {inputs} inputs in {bits} bits")
    groups = ceil_div(inputs, read_group_size(settings))
    weight.check_part("scales", (groups, outputs))
    weight.check_part("qzeros", (groups, word_count(outputs, bits, weight.parts["qzeros"])))
    return outputs, inputs


SCHEME = Scheme(method="gptq", plain_shape=_plain_shape, code_endings=("qweight",))
