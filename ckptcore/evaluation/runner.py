"""Runs models in the child process, and reads their weights for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, VerificationError, concerning
from ckptcore.evaluation.messages import Progress, Read
from ckptcore.evaluation.streamed import StreamedModel
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.node import Node
from ckptcore.tensors.scratch import Array
from ckptcore.util import child
from ckptcore.util.sizes import KiB

_PAGE = 4 * KiB  # a smaller gap between rows costs the disk the same whether read or not


@dataclass(frozen=True)
class Runner:
    pool: WorkerPool
    device: str
    show_progress: Callable[[Progress], None]

    def call(self, function: str, models: Sequence[StreamedModel], *arguments: object) -> Any:
        """Call a function of `child/calls.py` on the models."""
        require_transformers()

        def answer(question: Read | Progress) -> Array | None:
            self.pool.raise_if_stopped()
            if isinstance(question, Progress):
                self.show_progress(question)
                return None
            with concerning(f"Tensor {question.name}"):
                return self.read(models[question.model].node(question.name), question.boxes)

        blueprints = [model.blueprint(number) for number, model in enumerate(models)]
        try:
            return child.call(
                f"ckptcore.evaluation.child.calls:{function}",
                *(blueprints, self.device, *arguments),
                raise_if_stopped=self.pool.raise_if_stopped,
                answer=answer,
                needs_gpu=self.device != "cpu",
            )
        except child.ChildFailed as error:
            raise VerificationError(
                f"transformers cannot run this {blueprints[0].class_name}: {error}."
            ) from error

    def read(self, node: Node, boxes: Sequence[Box]) -> Array:
        """Return the raw elements of boxes that have one shape, stacked."""
        stacked = np.empty((len(boxes), *boxes[0].shape), node.dtype.carrier)
        # A new reader, because an old one would hold on to what the model did not ask for.
        reader = self.pool.reader(skip=_PAGE)

        def slabs() -> Iterator[tuple[Node, Box, Array]]:
            for index, box in enumerate(boxes if stacked.size else ()):
                part = node.crop(box)
                for slab in slab_boxes(box.shape, self.pool.slab // node.dtype.size):
                    yield part, slab, stacked[index, ...][slab.slices]

        def read(item: tuple[Node, Box, Array]) -> None:
            part, slab, out = item
            part.read(slab, out, reader)

        self.pool.each(read, slabs(), lambda item: item[0].extents(item[1]))
        return stacked


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def require_transformers() -> None:
    if not has_transformers():
        raise OptionError("Running a model needs transformers.", "Install the `hf` extra.")
