"""`quant_method: awq`, which is copied and checked, but not dequantized.

Only the usual layout, `gemm`, is known:

    X.qweight  int32  [inputs, outputs * bits / 32]
    X.scales          [groups, outputs]
    X.qzeros   int32  [groups, outputs * bits / 32]
"""

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.blocks import ceil_div, matrix_shape
from ckptcore.quantization.scheme import QuantizedWeight, Scheme, UnknownVariant
from ckptcore.quantization.settings import read_count, read_group_size, require_one_of
from ckptcore.tensors.boxes import Shape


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


SCHEME = Scheme(method="awq", plain_shape=_plain_shape, code_endings=("qweight",))
