"""`quant_method: awq`, which is read in 4 bits.

Only the usual layout, `gemm`, is known:

    X.qweight  int32  [inputs, outputs * bits / 32]
    X.scales          [groups, outputs]
    X.qzeros   int32  [groups, outputs * bits / 32]
"""

from dataclasses import replace

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import apply_scales, ceil_div, matrix_shape
from ckptcore.quantization.scheme import (
    PlainWeights,
    QuantizedWeight,
    Scheme,
    Stored,
    UnknownVariant,
    take_weights,
)
from ckptcore.quantization.settings import read_count, read_group_size, require_one_of
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dtypes import I32
from ckptcore.tensors.unpacked import unpack
from ckptcore.tensors.views import reshape

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has its even outputs in the low half


def _plain_shape(weight: QuantizedWeight, settings: Config) -> Shape:
    weight.require("scales")
    for key in ("version", "format", "checkpoint_format"):
        require_one_of(settings, key, None, "gemm", "GEMM")
    require_one_of(settings, "dynamic", None, {})
    if settings.get("backend") == "llm-awq":
        raise UnknownVariant("backend = llm-awq")
    weight.require("qzeros")
    inputs, words = matrix_shape(weight)
    outputs = words * 8 * weight.codes.dtype.size // read_count(settings, "bits")
    groups = ceil_div(inputs, read_group_size(settings))
    weight.check_part("scales", (groups, outputs))
    weight.check_part("qzeros", (groups, words))
    return outputs, inputs


def _read(tensors: Stored, settings: Config) -> PlainWeights:
    require_one_of(settings, "bits", 4)
    require_one_of(settings, "zero_point", None, True)
    for weight in take_weights(tensors, "qweight", ("scales", "qzeros")):
        with weight.named_in_errors():
            outputs, _ = _plain_shape(weight, settings)
        zero_words = weight.parts["qzeros"]
        if weight.codes.dtype is not I32 or zero_words.dtype is not I32:
            raise UnknownVariant(f"words of {weight.codes.dtype} ({weight.name})")
        codes, block = unpack(weight.codes, 1, outputs, _ORDER), (read_group_size(settings), 1)
        node = apply_scales(weight.name, "int4", [block], codes, weight.parts["scales"])
        zero_words = reshape(zero_words, (node.scales.shape[0], zero_words.shape[-1]))
        node = replace(node, zeros=unpack(zero_words, 1, outputs, _ORDER))
        yield weight.name.removesuffix("qweight") + "weight", transpose(node)


SCHEME = Scheme(method="awq", plain_shape=_plain_shape, read=_read, code_endings=("qweight",))
