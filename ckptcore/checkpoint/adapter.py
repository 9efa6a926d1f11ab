"""How a format describes a LoRA adapter that its trainer keeps under the trainer's own names."""

from typing import NamedTuple

from ckptcore.tensors.node import Node


class Factors(NamedTuple):
    """The update of one weight is `up @ down`. For stacked experts, both have an expert axis first.

    Attributes:
        down: [rank, inputs].
        up: [outputs, rank].
        row_blocks: More than 1 if the weight is fused of two halves, and `up` is this many blocks
            of rows, each with its share of both halves.
    """

    down: Node
    up: Node
    row_blocks: int = 1


class NativeAdapter(NamedTuple):
    """A trainer's adapter. The update of each weight is scaled by `alpha` over its own rank.

    Attributes:
        factors: By the trainer's name of the weight that they change.
        base: The weights that were adapted, if the checkpoint holds the whole model.
        alpha: None if the run does not state it.
        origin: Where `alpha` is from, as a message should name it.
        extra_layers: How many of the layers for multi-token prediction have factors.
    """

    factors: dict[str, Factors]
    base: dict[str, Node]
    alpha: float | None
    origin: str
    extra_layers: int


class NamedBase(NamedTuple):
    """What a run's settings say of the model that its adapter was trained on.

    Attributes:
        weights: The checkpoint that the run loaded: a path or a Hub id.
        release: The Hugging Face model that gave the run its config. `weights` may be a fine-tune.
        working_folder: The folder that the run's relative paths start from, if that is known.
    """

    weights: str | None = None
    release: str | None = None
    working_folder: str | None = None
