"""Undoes the two arguments that change what Megatron's stored numbers mean.

- `rotary_interleaved`: in each head of q and k, and in their norms, the rotated rows
  [0, 1, 2, 3, ...] become [0, 2, ..., 1, 3, ...]. The rows of v stay. Shapes do not change.
- `layernorm_zero_centered_gamma`: a norm's weight [hidden] gets 1 added, and becomes fp32.
"""

import re
from dataclasses import replace

from ckptcore.errors import SourceError
from ckptcore.formats.megatron.args import Args
from ckptcore.tensors.compute import Compute, can_compute, cast
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.transposing import inverse
from ckptcore.tensors.views import shuffle

_NORM = re.compile(r".*(norm\.|\.layer_norm_)weight")
_QKV = re.compile(r".*\.linear_qkv\.(weight|bias)")
_HEAD_NORM = re.compile(r".*\.[qk]_layernorm\.weight")


def to_plain(tensors: Tensors, args: Args) -> dict[str, Node]:
    """The tensors as a run without those two arguments would store the same model."""
    return {name: _convert(name, node, args, is_back=False) for name, node in tensors.items()}


def from_plain(tensors: Tensors, args: Args) -> dict[str, Node]:
    """The inverse of `to_plain`."""
    return {name: _convert(name, node, args, is_back=True) for name, node in tensors.items()}


def _convert(name: str, node: Node, args: Args, is_back: bool) -> Node:
    is_shifted = args.apply_layernorm_1p and _NORM.fullmatch(name) and can_compute(node)
    if is_shifted and is_back:
        node = _minus_one(node)
    if args.rotary_interleaved and (order := _row_order(name, args)):
        if not node.shape or node.shape[0] % len(order):
            raise SourceError(f"Tensor {name} is {list(node.shape)}, which its heads do not fill.")
        node = shuffle(node, inverse(order) if is_back else order)
    if is_shifted and not is_back:  # in fp32, since bf16 would lose most digits of a small weight
        node = Compute(F32, node.shape, ((1.0, node),), offset=1.0)
    return node


def _minus_one(node: Node) -> Node:
    if isinstance(node, Compute) and node.offset == 1:
        stored = node.terms[0][1]
        return stored if node.dtype is F32 else cast(stored, node.dtype)
    exact = node.recast(F32, cast) or node
    return replace(Compute(node.dtype, node.shape, ((1.0, exact),)), offset=-1.0)


def _row_order(name: str, args: Args) -> tuple[int, ...]:
    """The new order of the rows in one group of heads. Empty if the tensor's rows stay."""
    if not (_QKV.fullmatch(name) or _HEAD_NORM.fullmatch(name)):
        return ()
    size, heads, groups = args.head_dim, args.num_attention_heads, args.kv_heads
    if not (size and heads and groups) or size * heads > 2**20:
        raise SourceError("The run has rotary_interleaved, but does not give its heads' sizes.")
    rotated = int(size * (args.rotary_fraction or 1))
    head = (*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size))
    if _HEAD_NORM.fullmatch(name):
        return head
    count = heads // groups + 1
    moved = (number * size + row for number in range(count) for row in head)
    return (*moved, *range(count * size, (count + 1) * size))
