"""`quant_method: compressed-tensors`, the scheme that llm-compressor writes.

X.weight             fp8 or int8  [rows, columns], or else
X.weight_packed      int32        [rows, ceil(columns * bits / 32)], with
X.weight_shape       int64        [2], or for fp4
X.weight_packed      uint8        [rows, columns / 2]
X.weight_scale                    one per tensor, row, group of columns or block
X.weight_zero_point               one per scale, packed along the rows if the weight is packed
X.weight_global_scale             one number, which divides NVFP4's scales
X.weight_g_idx                    the group of each column, if the groups are reordered
"""

from ckptcore.quantization.compressed_tensors.layout import plain_shape
from ckptcore.quantization.compressed_tensors.reading import read
from ckptcore.quantization.compressed_tensors.writing import RECIPES, like
from ckptcore.quantization.scheme import Scheme

SCHEME = Scheme("compressed-tensors", plain_shape, read, recipes=RECIPES, like=like)
