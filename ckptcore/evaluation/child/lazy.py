"""A torch tensor whose elements are read only when an operation needs them.

    a view (`t`, `select`, `slice`, `to`)  stays lazy, so `experts[5]` reads only that expert
    an embedding                           reads the rows of the given ids
    a product with a matrix                reads the matrix in blocks of rows
    a product with the head                gives lazy logits, which stay lazy when they are scaled
    anything else                          reads the whole tensor, and drops it afterwards

The class's own `forward` therefore runs unchanged, wherever it uses a weight.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptcore.evaluation.messages import CannotRun
from ckptcore.tensors.boxes import Box, Shape, with_item

aten = torch.ops.aten

BLOCK = 2**21  # elements of a matrix that are held at a time


@dataclass(frozen=True)
class Elements:
    """Where a lazy tensor's elements come from.

    Attributes:
        read: Returns boxes of one shape, stacked along a new first dim.
        is_transposed: Whether the last two dims are exchanged, so that stored rows are columns.
    """

    read: Callable[[list[Box]], torch.Tensor]
    role: Literal["weight", "head", "logits"] = "weight"
    is_transposed: bool = False


class Lazy(torch.Tensor):
    elements: Elements
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: Shape, dtype: torch.dtype, device: Any, elements: Elements) -> Self:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.elements = elements
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        _refuse_writing(operation, args)
        rule = _RULES.get(operation) or _elementwise
        result = rule(operation, *args, **kwargs)
        if result is NotImplemented:
            args, kwargs = tree_map_only(Lazy, read_whole, (args, kwargs))
            return operation(*args, **kwargs)
        return result

    def derive(self, shape: Shape, read: Callable[[list[Box]], torch.Tensor], **how: Any) -> "Lazy":
        return Lazy(shape, self.dtype, self.device, replace(self.elements, read=read, **how))


def read_box(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """Return a box of a lazy or an ordinary tensor."""
    return tensor.elements.read([box])[0] if isinstance(tensor, Lazy) else tensor[box.slices]


def read_whole(tensor: torch.Tensor) -> torch.Tensor:
    return read_box(tensor, Box.whole(tuple(tensor.shape)))


def blocks(shape: Shape, dim: int, elements: int) -> Iterator[Box]:
    """Cut a shape along one dim into boxes of about so many elements."""
    whole = Box.whole(shape)
    step = max(1, elements * shape[dim] // max(whole.numel, 1))
    for start in range(0, shape[dim], step):
        yield whole.along(dim, start, min(step, shape[dim] - start))


def _refuse_writing(operation: Any, args: tuple[Any, ...]) -> None:
    """A lazy tensor would forget the change, and the model would compute something else."""
    for argument, value in zip(operation._schema.arguments, args, strict=False):
        if isinstance(value, Lazy) and argument.alias_info and argument.alias_info.is_write:
            what = "logits" if value.elements.role == "logits" else "weights"
            raise CannotRun(f"its forward pass changes its {what} in place")


def _same(_: Any, tensor: Lazy, **settings: Any) -> Lazy:
    return tensor.derive(tuple(tensor.shape), tensor.elements.read)


def _convert(operation: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    def empty(like: Lazy) -> torch.Tensor:
        return torch.empty(0, dtype=like.dtype, device=like.device)

    if not isinstance(tensor, Lazy):  # as in `x.type_as(weight)`, which needs no element
        return operation(tensor, *tree_map_only(Lazy, empty, args), **kwargs)
    like = operation(empty(tensor), *tree_map_only(Lazy, empty, args), **kwargs)
    elements = replace(tensor.elements, read=lambda boxes: tensor.elements.read(boxes).to(like))
    return Lazy(tuple(tensor.shape), like.dtype, like.device, elements)


def _transpose(_: Any, tensor: Lazy, first: int = 0, second: int = 1) -> Any:
    last = tensor.ndim - 1
    if last < 1 or {first % tensor.ndim, second % tensor.ndim} != {last - 1, last}:
        return NotImplemented
    order = (*range(last - 1), last, last - 1)
    return tensor.derive(
        tuple(tensor.shape[dim] for dim in order),
        lambda boxes: tensor.elements.read([box.permuted(order) for box in boxes]).mT,
        is_transposed=not tensor.elements.is_transposed,
    )


def _select(_: Any, tensor: Lazy, dim: int, index: int) -> Any:
    if dim != 0 or tensor.ndim < 3:
        return NotImplemented
    start = range(tensor.shape[0])[index]

    def read(boxes: list[Box]) -> torch.Tensor:
        return tensor.elements.read([Box((start, *b.start), (1, *b.shape)) for b in boxes])[:, 0]

    return tensor.derive(tuple(tensor.shape[1:]), read)


def _split_rows(_: Any, tensor: Lazy, sizes: Sequence[int]) -> Any:
    """DBRX keeps its experts below one another in one matrix, and views that as a stack."""
    if tensor.ndim != 2 or len(sizes) != 3 or tensor.elements.is_transposed:
        return NotImplemented
    shape = tuple(torch.empty(tensor.shape, device="meta").view(sizes).shape)
    if shape[2] != tensor.shape[1]:
        return NotImplemented

    def read(boxes: list[Box]) -> torch.Tensor:
        matrices = [
            Box((expert * shape[1] + box.start[1], box.start[2]), box.shape[1:])
            for box in boxes
            for expert in range(box.start[0], box.stop[0])
        ]
        return tensor.elements.read(matrices).reshape(len(boxes), *boxes[0].shape)

    return tensor.derive(shape, read)


def _slice(
    _: Any,
    tensor: Lazy,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Any:
    dim %= tensor.ndim
    kept = range(tensor.shape[dim])[start:stop]
    if step != 1 or not kept:
        return NotImplemented
    origin = with_item((0,) * tensor.ndim, dim, kept.start)
    return tensor.derive(
        with_item(tuple(tensor.shape), dim, len(kept)),
        lambda boxes: tensor.elements.read([box.moved(origin) for box in boxes]),
    )


def _embed(_: Any, table: Any, ids: Any, *for_training: Any) -> Any:
    if not isinstance(table, Lazy) or isinstance(ids, Lazy) or not ids.numel():
        return NotImplemented
    rows, places = ids.unique(return_inverse=True)
    if rows[0] < 0 or rows[-1] >= table.shape[0]:
        raise IndexError(f"an embedding of {table.shape[0]} rows has no row {int(rows[-1])}")
    boxes = [Box((row, 0), (1, table.shape[1])) for row in rows.tolist()]
    return table.elements.read(boxes)[:, 0][places]


def _linear(operation: Any, inputs: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(inputs, Lazy) or not isinstance(weight, Lazy) or weight.ndim != 2:
        return NotImplemented
    product = _multiply(operation, inputs, _transpose(operation, weight))
    return product if bias is None else product + bias


def _add_product(operation: Any, bias: Any, inputs: Any, matrix: Any, **factors: Any) -> Any:
    product = NotImplemented if factors else _multiply(operation, inputs, matrix)
    return product if product is NotImplemented else product + bias


def _multiply(_: Any, inputs: Any, matrix: Any) -> Any:
    if isinstance(inputs, Lazy) or not isinstance(matrix, Lazy):
        return NotImplemented
    if matrix.ndim == inputs.ndim == 3 and len(inputs) == len(matrix):
        return _multiply_by_experts(inputs, matrix)
    if matrix.ndim != 2:
        return NotImplemented
    if matrix.elements.role == "head":
        return _defer_product(inputs.clone(), matrix)
    return _multiply_in_blocks(inputs, matrix)


def _multiply_by_experts(inputs: torch.Tensor, experts: Lazy) -> torch.Tensor:
    """Llama 4 gives all tokens to all experts, as zeros where they are not routed."""
    result = inputs.new_zeros(*inputs.shape[:2], experts.shape[2])
    for index, tokens in enumerate(inputs):
        if tokens.any():
            result[index] = _multiply_in_blocks(tokens, _select(None, experts, 0, index))
    return result


def _multiply_in_blocks(inputs: torch.Tensor, matrix: Lazy) -> torch.Tensor:
    """Sum in fp32 and round once, as a GPU does. Most CPUs are also very slow in bf16."""
    rows, columns = matrix.shape
    flat = inputs.reshape(-1, rows).float()
    result = flat.new_zeros(len(flat), columns)
    # Each block is a stretch of the stored rows, which are the columns of a transposed matrix.
    for box in blocks((rows, columns), int(matrix.elements.is_transposed), BLOCK):
        inner, outer = box.slices[:2]
        result[:, outer].addmm_(flat[:, inner], read_box(matrix, box).float())
    return result.view(*inputs.shape[:-1], columns).to(inputs.dtype)


def _defer_product(inputs: torch.Tensor, head: Lazy) -> Lazy:
    def compute(box: Box) -> torch.Tensor:
        columns = _slice(None, head, 1, box.start[-1], box.stop[-1])
        return _multiply_in_blocks(inputs[box.slices[:-2]], columns)

    shape = (*inputs.shape[:-1], head.shape[1])
    return head.derive(shape, lambda boxes: torch.stack([*map(compute, boxes)]), role="logits")


def _elementwise(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Defer what a class does to its logits, such as adding a bias or soft-capping."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    logits = next((t for t in tensors if isinstance(t, Lazy) and t.elements.role == "logits"), None)
    if logits is None or torch.Tag.pointwise not in operation.tags or operation._schema.is_mutable:
        return NotImplemented
    shape = tuple(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    if shape != logits.shape:
        return NotImplemented

    def capture(tensor: torch.Tensor) -> torch.Tensor:
        stays_lazy = isinstance(tensor, Lazy) and tensor.shape == shape
        return tensor if stays_lazy else read_whole(tensor).clone().expand(shape)

    args, kwargs = tree_map_only(torch.Tensor, capture, (args, kwargs))

    def compute(box: Box) -> torch.Tensor:
        some, named = tree_map_only(torch.Tensor, lambda t: read_box(t, box), (args, kwargs))
        result: torch.Tensor = operation(*some, **named)
        return result

    dtype = compute(Box.whole((1,) * len(shape))).dtype
    elements = Elements(lambda boxes: torch.stack([*map(compute, boxes)]), "logits")
    return Lazy(shape, dtype, logits.device, elements)


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default, aten.contiguous.default), _same),
    **dict.fromkeys((aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other), _convert),
    **dict.fromkeys((aten._to_copy.default, aten.type_as.default), _convert),
    **dict.fromkeys((aten.t.default, aten.numpy_T.default, aten.transpose.int), _transpose),
    **dict.fromkeys((aten.matmul.default, aten.mm.default, aten.bmm.default), _multiply),
    **dict.fromkeys((aten.view.default, aten.reshape.default), _split_rows),
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.embedding.default: _embed,
    aten.linear.default: _linear,
    aten.addmm.default: _add_product,
}
