"""Undoes the two arguments that change what Megatron's stored numbers mean.

- `rotary_interleaved`: in each head of q and k, and in their norms, the rotated rows
  [0, 1, 2, 3, ...] become [0, 2, ..., 1, 3, ...]. The rows of v stay. Shapes do not change.
- `layernorm_zero_centered_gamma`: a norm's weight [hidden] is stored as its difference from 1. Some
  families keep some norms that way too. Where run and family differ, 1 is added or taken, in fp32.
"""

import re
from collections.abc import Callable

from ckptcore.errors import SourceError
from ckptcore.formats.megatron.args import Args
from ckptcore.tensors.compute import Compute, can_compute, cast
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.transposing import inverse
from ckptcore.tensors.views import shuffle

_NORM = re.compile(r".*(norm\.|\.layer_norm_)weight")
# The run's setting does not reach a vision tower, Mamba's norm, or transformers' modules in slime.
_AS_IN_TRANSFORMERS = re.compile(
    r"vision_model\..*|.*\.(mixer\.norm|linear_attn\.norm|self_attention\.input_layernorm)\.weight"
)
_QKV = re.compile(r".*\.linear_qkv\.(weight|bias)")
_HEAD_NORM = re.compile(r".*\.[qk]_layernorm\.weight")


# Whether the family keeps a norm zero-centred, by Megatron's key.
IsCentered = Callable[[str], bool]


def to_plain(tensors: Tensors, args: Args, is_centered: IsCentered) -> dict[str, Node]:
    """The tensors with the values that transformers has for them."""
    return {
        name: _add(to_plain_rows(name, node, args), _offset(name, args, is_centered))
        for name, node in tensors.items()
    }


def to_plain_rows(name: str, node: Node, args: Args) -> Node:
    return _reorder(name, node, _row_order(name, args))


def from_plain(tensors: Tensors, args: Args, is_centered: IsCentered) -> dict[str, Node]:
    """The inverse of `to_plain`."""
    return {
        name: from_plain_rows(name, _add(node, -_offset(name, args, is_centered)), args)
        for name, node in tensors.items()
    }


def from_plain_rows(name: str, node: Node, args: Args) -> Node:
    return _reorder(name, node, inverse(_row_order(name, args)))


def _offset(name: str, args: Args, is_centered: IsCentered) -> int:
    """What must be added to a stored tensor to give transformers' tensor."""
    if not _NORM.fullmatch(name) or _AS_IN_TRANSFORMERS.fullmatch(name):
        return 0
    return bool(args.apply_layernorm_1p) - is_centered(name)


def _add(node: Node, offset: int) -> Node:
    """Add in fp32, since bf16 would lose most digits of a small weight."""
    if not offset or not can_compute(node):
        return node
    if isinstance(node, Compute) and node.offset == -offset:  # this only undoes the reading
        stored = node.terms[0][1]
        return stored if node.dtype is F32 else cast(stored, node.dtype)
    exact = node.recast(F32, cast) or node
    return Compute(F32, node.shape, ((1.0, exact),), offset=float(offset))


def _reorder(name: str, node: Node, order: tuple[int, ...]) -> Node:
    if not order:
        return node
    if not node.shape or node.shape[0] % len(order):
        raise SourceError(f"Tensor {name} is {list(node.shape)}, which its heads do not fill.")
    return shuffle(node, order)


def _row_order(name: str, args: Args) -> tuple[int, ...]:
    """The new order of the rows in one group of heads. Empty if the tensor's rows stay."""
    if not (args.rotary_interleaved and (_QKV.fullmatch(name) or _HEAD_NORM.fullmatch(name))):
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
