"""A rule says how some tensors are named and laid out in two namings. It works both ways."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, product
from math import prod

from ckptcore.models.data import Data
from ckptcore.models.names.templates import holes
from ckptcore.models.sizes import Sizes
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.boxes import Shape, chunk, with_item
from ckptcore.tensors.cutting import narrow, transpose, unstack
from ckptcore.tensors.node import Node
from ckptcore.tensors.transposing import inverse
from ckptcore.tensors.views import reshape, shuffle

Grid = list[list[Node]]  # per part, its tensor for each value of the extra index (or just one)


class Unfit(Exception):
    """The tensors do not have the shapes that a rule takes."""


class Rule(Data):
    """One side has a *whole* tensor, and the other its *parts*.

    The parts are the side that is a list, or else the published one. With nothing but the two
    names, a rule renames. The steps from the whole to the parts are, in this order:

    Attributes:
        pad: Drop the rows past this size. They are not added again.
        transpose: Exchange these two dims.
        interleave: On this dim, take the even places first and then the odd ones.
        dim: Cut this dim into the parts: evenly, or in the proportion of the sizes `shares`. With
            `groups`, each of that many groups of rows holds its share of every part.
        rotary: Per part, the size that counts its heads. In each head the even rows go first.
        swap: Three sizes. The rows of the first part are seen as a grid of them, and the second
            and third dims of that grid are exchanged.
        unflatten: Give the last dim the shape of these sizes.
        shards: A hole that only the parts have counts along dim 0: one index each, as stacked
            experts do, or the pieces of `torch.chunk` if this size says how many.
        halves: The native tensor holds the two halves of this dim apart, as [2, half]. This step
            comes first if that tensor is the whole, and else last.
        when: The rule holds only for a model in which this size is not 0.
        tp_dim: The dim of the weight that tensor parallelism cuts.
        is_trained_form: The optimizer has this form, although an earlier rule names the weight.
    """

    native: str | tuple[str, ...]
    published: str | tuple[str, ...]
    pad: str | None = None
    transpose: tuple[int, int] | None = None
    interleave: int | None = None
    dim: int = 0
    shares: tuple[str, ...] = ()
    groups: str | None = None
    rotary: tuple[str, ...] = ()
    swap: tuple[str | int, str | int, str | int] | None = None
    unflatten: tuple[str, ...] = ()
    shards: str | None = None
    halves: int | None = None
    when: str | None = None
    tp_dim: int | None = None
    is_trained_form: bool = False

    @property
    def whole_is_native(self) -> bool:
        return isinstance(self.native, str)

    def side(self, native: bool) -> tuple[str, ...]:
        names = self.native if native else self.published
        return (names,) if isinstance(names, str) else names

    @cached_property
    def index(self) -> str | None:
        """The hole that only the parts have."""
        whole, parts = self.side(self.whole_is_native), self.side(not self.whole_is_native)
        return next((hole for hole in holes(parts[0]) if hole not in holes(whole[0])), None)

    @cached_property
    def only_renames(self) -> bool:
        reorders = self.transpose or any(self.rotary) or self.swap or self.unflatten
        is_plain = not (self.pad or reorders or self.index)
        return (
            is_plain and self.interleave is None and self.halves is None and len(self._parts) == 1
        )

    @property
    def _parts(self) -> tuple[str, ...]:
        return self.side(not self.whole_is_native)

    def take_apart(self, whole: Node, sizes: Sizes, lengths: Sequence[int] = ()) -> Grid:
        """Cut `whole` into its parts. Known `lengths` of the parts take the place of `shares`."""
        if self.whole_is_native:
            whole = _join_halves(whole, self.halves)
        dims = [self.dim, self.interleave or 0, *(self.transpose or ()), int(bool(self.index))]
        if not whole.numel or max(dims) >= len(whole.shape):
            raise Unfit(f"it is {list(whole.shape)}")
        if self.pad:
            whole = narrow(whole, 0, 0, min(sizes[self.pad], whole.shape[0]))
        if self.transpose:
            whole = transpose(whole, *self.transpose)
        if self.interleave is not None:
            whole = _regroup(whole, self.interleave, to_halves=True)
        parts = self._reordered(self._cut(whole, sizes, lengths), sizes, to_halves=True)
        if self.swap:
            parts[0] = _swap(parts[0], *self._grid(sizes))
        if self.unflatten:
            parts[0] = _unflatten(parts[0], tuple(sizes[size] for size in self.unflatten))
        grid = [self._unstack(part, sizes) if self.index else [part] for part in parts]
        if self.whole_is_native:
            return grid
        return [[_split_halves(node, self.halves) for node in nodes] for nodes in grid]

    def put_together(self, grid: Grid, sizes: Sizes) -> Node:
        if not self.whole_is_native:
            grid = [[_join_halves(node, self.halves) for node in nodes] for nodes in grid]
        parts = [self._stack(nodes) if self.index else nodes[0] for nodes in grid]
        if self.unflatten:
            kept = parts[0].shape[: -len(self.unflatten)]
            parts[0] = reshape(parts[0], (*kept, prod(parts[0].shape[len(kept) :])))
        if self.swap:
            outer, first, second = self._grid(sizes)
            parts[0] = _swap(parts[0], outer, second, first)
        whole = self._join(self._reordered(parts, sizes, to_halves=False), sizes)
        if max(self.interleave or 0, *(self.transpose or (0,))) >= len(whole.shape):
            raise Unfit(f"it is {list(whole.shape)}")
        if self.interleave is not None:
            whole = _regroup(whole, self.interleave, to_halves=False)
        if self.transpose:
            whole = transpose(whole, *self.transpose)
        return _split_halves(whole, self.halves) if self.whole_is_native else whole

    def _grid(self, sizes: Sizes) -> list[int]:
        return [size if isinstance(size, int) else sizes[size] for size in self.swap or ()]

    def _cut(self, whole: Node, sizes: Sizes, lengths: Sequence[int]) -> list[Node]:
        count, total = len(self._parts), whole.shape[self.dim]
        shares = lengths or [sizes[share] for share in self.shares]
        if count == 1 or not shares:
            return [narrow(whole, self.dim, *chunk(total, count, i)) for i in range(count)]
        groups = sizes[self.groups] if self.groups else 1
        if not all((groups, *shares)):
            raise Unfit("the config does not say where its parts begin")
        if any(total * s % (groups * sum(shares)) for s in shares):
            raise Unfit(f"its {total} rows cannot be cut in the proportion {list(shares)}")
        lengths = [total * share // sum(shares) // groups for share in shares]
        grouped, starts = _grouped(whole, self.dim, groups), accumulate(lengths, initial=0)
        return [
            _ungrouped(narrow(grouped, self.dim + 1, start, length), self.dim)
            for start, length in zip(starts, lengths, strict=False)
        ]

    def _join(self, parts: list[Node], sizes: Sizes) -> Node:
        if len(parts) == 1:
            return parts[0]
        _require_alike(parts, self.dim)
        if not self.groups:
            return concatenate(parts, self.dim)
        grouped = [_grouped(part, self.dim, sizes[self.groups]) for part in parts]
        return _ungrouped(concatenate(grouped, self.dim + 1), self.dim)

    def _reordered(self, parts: list[Node], sizes: Sizes, to_halves: bool) -> list[Node]:
        heads = self.rotary or ("",) * len(parts)
        return [
            _rotary(part, sizes[size], to_halves) if size else part
            for part, size in zip(parts, heads, strict=True)
        ]

    def _unstack(self, node: Node, sizes: Sizes) -> list[Node]:
        rows = node.shape[0]
        if not self.shards:
            return unstack(node)
        count = min(sizes[self.shards], rows) or 1
        pieces = (narrow(node, 0, *chunk(rows, count, i)) for i in range(count))
        return [piece for piece in pieces if piece.numel]

    def _stack(self, nodes: list[Node]) -> Node:
        pieces = nodes if self.shards else [reshape(node, (1, *node.shape)) for node in nodes]
        _require_alike(pieces, 0)
        return concatenate(pieces)


def _require_alike(nodes: list[Node], dim: int) -> None:
    kinds = {(node.dtype, with_item(node.shape, dim, 0)) for node in nodes}
    if len(kinds) > 1 or any(len(node.shape) <= dim or not node.numel for node in nodes):
        found = dict.fromkeys(f"{node.dtype} {list(node.shape)}" for node in nodes)
        raise Unfit(f"its parts are {' and '.join(list(found)[:3])}")


def _grouped(node: Node, dim: int, groups: int) -> Node:
    if not groups or node.shape[dim] % groups:
        raise Unfit(f"it is {list(node.shape)}, which is not {groups} groups")
    inside = (groups, node.shape[dim] // groups)
    return reshape(node, (*node.shape[:dim], *inside, *node.shape[dim + 1 :]))


def _ungrouped(node: Node, dim: int) -> Node:
    joined = node.shape[dim] * node.shape[dim + 1]
    return reshape(node, (*node.shape[:dim], joined, *node.shape[dim + 2 :]))


def _join_halves(node: Node, dim: int | None) -> Node:
    if dim is None:
        return node
    # [half, 2] has as many elements as [2, half], and another order.
    if len(node.shape) < dim + 2 or node.shape[dim] != 2:
        raise Unfit(f"it is {list(node.shape)}, which has no two halves on dim {dim}")
    return _ungrouped(node, dim)


def _split_halves(node: Node, dim: int | None) -> Node:
    if dim is None:
        return node
    if len(node.shape) <= dim:
        raise Unfit(f"it is {list(node.shape)}")
    return _grouped(node, dim, 2)


def _regroup(node: Node, dim: int, to_halves: bool) -> Node:
    if not node.numel or node.shape[dim] % 2:
        raise Unfit(f"it is {list(node.shape)}, which is not pairs")
    grouped = _grouped(node, dim, node.shape[dim] // 2 if to_halves else 2)
    return _ungrouped(transpose(grouped, dim, dim + 1), dim)


def _swap(node: Node, outer: int, first: int, second: int) -> Node:
    """Turn rows that go as [outer, first, second, inner] into [outer, second, first, inner]."""
    cells = outer * first * second
    if not (cells and node.numel and node.shape) or node.shape[0] % cells:
        raise Unfit(f"it is {list(node.shape)}, which is not {outer} x {first} x {second} heads")
    inner = node.shape[0] // cells
    order = (
        (a * second + b) * inner + row
        for b, a, row in product(range(second), range(first), range(inner))
    )
    return shuffle(node, tuple(order))


def _unflatten(node: Node, inner: Shape) -> Node:
    if node.shape[-1] != prod(inner):
        raise Unfit(f"it is {list(node.shape)}, whose rows are not {list(inner)}")
    return reshape(node, (*node.shape[:-1], *inner))


def _rotary(node: Node, heads: int, to_halves: bool) -> Node:
    """Some models rotate neighbouring rows of a head together, and transformers its two halves."""
    if not (heads and node.numel and node.shape) or node.shape[0] % (2 * heads):
        raise Unfit(f"it is {list(node.shape)}, which is not {heads} heads")
    size = node.shape[0] // heads
    order = (*range(0, size, 2), *range(1, size, 2))
    return shuffle(node, order if to_halves else inverse(order))
