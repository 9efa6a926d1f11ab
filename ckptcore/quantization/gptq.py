"""`quant_method: gptq`, which is read in 4 and 8 bits.

X.qweight  int32  [inputs * bits / 32, outputs]
X.scales          [groups, outputs]
X.qzeros   int32  [groups, outputs * bits / 32]
X.g_idx    int32  [inputs], which older writers leave out

The format `gptq` stores each zero point less 1, and `gptq_v2` stores it as it is.
"""

from contextlib import suppress
from dataclasses import replace
from math import prod

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import (
    apply_scales,
    by_group_index,
    ceil_div,
    matrix_shape,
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
from ckptcore.quantization.settings import read_count, read_group_size, read_table, require_one_of
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dequantized import Codes
from ckptcore.tensors.dtypes import I32
from ckptcore.tensors.unpacked import unpack
from ckptcore.tensors.views import reshape


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    return _shape_under(weight, _settings_of(weight, settings))


def _settings_of(weight: QuantizedWeight, settings: Config) -> Config:
    weight.require("scales")
    weight.require("qzeros")
    for key in ("checkpoint_format", "format"):
        require_one_of(settings, key, None, "gptq", "gptq_v2")
    # `dynamic` gives some modules other bits or groups. The tensors show which modules those are.
    for override in read_table(settings, "dynamic").values():
        if isinstance(override, dict) and override:
            with suppress(Misfit):
                _shape_under(weight, own := {**settings, **override})
                return own
    return settings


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


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    require_one_of(settings, "adapter", None, {})  # GPTQModel's correction of low rank
    require_one_of(settings, "rotation", None)
    for weight in take_weights(tensors, "qweight", ("scales", "qzeros", "g_idx")):
        with weight.named_in_errors():
            outputs, inputs = _shape_under(weight, own := _settings_of(weight, settings))
        require_one_of(own, "bits", 4, 8)
        bits, zero_words = read_count(own, "bits"), weight.parts["qzeros"]
        if weight.codes.dtype is not I32 or zero_words.dtype is not I32:
            raise UnknownVariant(f"words of {weight.codes.dtype} ({weight.name})")
        order, block = tuple(range(32 // bits)), (read_group_size(own), 1)
        codes = unpack(weight.codes, 0, inputs, order)
        kind: Codes = "int4" if bits == 4 else "int8"
        node = apply_scales(weight.name, kind, [block], codes, weight.parts["scales"])
        is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
        ones = 0 if is_v2 else sum(1 << bits * field for field in order)
        zero_words = reshape(zero_words, (node.scales.shape[0], zero_words.shape[-1]))
        node = replace(node, zeros=unpack(zero_words, 1, outputs, order, ones))
        if indices := weight.parts.get("g_idx"):
            node = by_group_index(weight.name, node, indices, 0)
        elif own.get("desc_act") and node.scales.shape[0] > 1:
            raise Misfit(f"{weight.name} has reordered groups, and its g_idx is missing")
        yield weight.name.removesuffix("qweight") + "weight", transpose(node)


SCHEME = Scheme(method="gptq", plain_shape=_plain_shape, read=_read, code_endings=("qweight",))
