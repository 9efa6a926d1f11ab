"""A tensor whose pieces are looked up only if it is used."""

from collections.abc import Callable
from typing import Any

from ckptcore.tensors.boxes import Box
from ckptcore.tensors.node import Node, immutable
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.scratch import Array


@immutable
class Deferred(Node):
    """Stands for the node `look_up(name)`. `look_up` must cache its results."""

    name: str
    look_up: Callable[[str], Node]

    @property
    def inner(self) -> Node:
        return self.look_up(self.name)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read(box, out, reader)

    def _crop(self, box: Box) -> Node:
        return self.inner.crop(box)

    def encode(self) -> list[Any]:
        return self.inner.encode()
