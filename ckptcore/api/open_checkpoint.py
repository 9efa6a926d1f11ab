"""`open_checkpoint`: any checkpoint as lazy tensors. Nothing is read until it is asked for."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import storage_faults
from ckptcore.job.options import Options
from ckptcore.storage import urls
from ckptcore.tensors.assembly import parts
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import files_of
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import load_source

if TYPE_CHECKING:
    import torch


def open_checkpoint(url: str | os.PathLike[str], select: str = "all") -> "LazyCheckpoint":
    """Read a checkpoint's metadata. `select` is as for `convert`, but translates no names."""
    context = Context(Options.parse({"select": select}), is_export=False)
    with storage_faults():
        checkpoint = context.open(url := urls.normalize(url))
        if select != "all":
            tensors = load_source(url, context).selection.tensors
            checkpoint = replace(checkpoint, tensors=tensors, values={})
    return LazyCheckpoint(checkpoint)


@dataclass(frozen=True)
class Part:
    """A piece of a tensor as one rank stored it.

    It is the box of `shape` at `start` or, if `flat` is set, that row-major range of the box.
    """

    name: str
    rank: int
    file: str
    start: Shape
    shape: Shape
    flat: tuple[int, int] | None
    _node: Node = field(repr=False)

    def read(self) -> "torch.Tensor":
        return _read(self.name, self._node)


class LazyTensor:
    def __init__(self, name: str, node: Node, ranks: Mapping[str, int]) -> None:
        self.name, self._node, self._ranks = name, node, ranks

    def __repr__(self) -> str:
        return f"LazyTensor({self.name!r}, {self._node.dtype}, {list(self.shape)})"

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> "torch.dtype":
        from ckptcore.api.torch_fill import torch_dtype

        return torch_dtype(self._node)

    @property
    def parts(self) -> list[Part]:
        """Which rank and file holds which part, replicas included and empty ones left out."""
        return [
            Part(self.name, self._ranks.get(leaf.file, 0), leaf.file, *box, flat, leaf)
            for (box, flat), leaf in parts(self._node)
        ]

    def read(self) -> "torch.Tensor":
        return _read(self.name, self._node)

    def __getitem__(self, index: Any) -> "torch.Tensor":
        """Integers, slices and `...`, as in torch. Only the box that they span is read."""
        keys = list(index) if isinstance(index, tuple) else [index]
        at = keys.index(...) if ... in keys else len(keys)
        given = len(keys) - (... in keys)
        if given > len(self.shape):
            raise IndexError(f"{self.name} has only {len(self.shape)} dims")
        keys[at : at + 1] = [slice(None)] * (len(self.shape) - given)
        box, rest = Box.whole(self.shape), []
        for axis, key in enumerate(keys):
            chosen = range(self.shape[axis])[key]
            if isinstance(chosen, int):
                box = box.along(axis, chosen, 1)
            elif chosen.step < 0:
                raise IndexError("a step must be above zero, as in torch")
            else:
                box = box.along(axis, chosen.start, chosen[-1] + 1 - chosen.start if chosen else 0)
            rest.append(0 if isinstance(chosen, int) else slice(None, None, chosen.step))
        return _read(self.name, self._node.crop(box))[tuple(rest)]


class _Values(Mapping[str, Any]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __getitem__(self, name: str) -> Any:
        with storage_faults():
            return materialized(name, self._checkpoint.value(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.values)

    def __len__(self) -> int:
        return len(self._checkpoint.values)


class LazyCheckpoint:
    """`tensors` and `values` by flat name. An unknown class's object is an inert placeholder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.format, self.ranks = checkpoint.format, checkpoint.world_size
        self.values: Mapping[str, Any] = _Values(checkpoint)
        self.tensors: Mapping[str, LazyTensor] = {
            name: LazyTensor(name, node, checkpoint.ranks)
            for name, node in checkpoint.tensors.items()
        }

    def parts(self, rank: int | None = None, prefix: str = "") -> Iterator[Part]:
        """The pieces of one rank, or of all, for the names that start with `prefix`."""
        for name, tensor in self.tensors.items():
            if name.startswith(prefix):
                yield from (part for part in tensor.parts if rank in (None, part.rank))


def materialized(name: str, value: Any) -> Any:
    """A value with the tensors inside it read."""
    if isinstance(value, dict):
        return {key: materialized(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(materialized(name, item) for item in value)
    return _read(name, value) if isinstance(value, Node) else value


def _read(name: str, node: Node) -> "torch.Tensor":
    import torch

    from ckptcore.api.torch_fill import Transfer, fill, torch_dtype

    tensor = torch.empty(node.shape, dtype=torch_dtype(node), device="cpu")
    with storage_faults():
        fill([Transfer(name, node, tensor)], None, remote=any(map(urls.protocol, files_of(node))))
    return tensor
