"""What the converter and the child process tell one another."""

from typing import Any, NamedTuple

from ckptcore.errors import VerificationError
from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.scratch import Array


class CannotRun(VerificationError):
    """The model may be right, but ckptflow has no way to run its class."""


class TakesNoText(CannotRun):
    """The model's input is images or sound."""


class Blueprint(NamedTuple):
    """All that the child needs to build a model.

    Attributes:
        number: The model's place among the models of one call.
        weights: The dtype and shape of each tensor, by its name in the loaded model.
        published: The same for the published names, which transformers 4 has for experts.
        is_custom: Whether the model's own code may be other than transformers'.
        is_opaque: Whether no rule gives the class's live names.
    """

    number: int
    url: str
    class_name: str
    config: dict[str, Any]
    weights: dict[str, tuple[str, Shape]]
    published: dict[str, tuple[str, Shape]]
    is_custom: bool
    is_opaque: bool


class Read(NamedTuple):
    """The child asks for boxes of one tensor. They have one shape, and come back stacked."""

    model: int
    name: str
    boxes: list[Box]


class Progress(NamedTuple):
    """The child has begun a layer. All numbers count from 1."""

    layer: int
    layers: int
    forward_pass: int
    forward_passes: int

    @property
    def share(self) -> float:
        return (self.forward_pass - 1 + self.layer / self.layers) / self.forward_passes

    def __str__(self) -> str:
        passes = f", pass {self.forward_pass} of {self.forward_passes}"
        return f"layer {self.layer} of {self.layers}{passes if self.forward_passes > 1 else ''}"


class Text(NamedTuple):
    """What a model is scored on. `content` is None for the built-in text."""

    content: str | None
    tokenizer: dict[str, bytes]  # its files by name; empty if the model has none
    window: int  # the most tokens in one sequence


class Picks(NamedTuple):
    """Some of a model's outputs at each position, and how many outputs it has there."""

    values: Array
    width: int


class Difference(NamedTuple):
    """By how much a module's output differs between two models."""

    module: str
    layer: int | None
    part: str  # in words, such as "layer 0's attention"
    relative_error: float


class Scores(NamedTuple):
    """What a model has scored. A figure that its task lacks is None.

    Attributes:
        task: `causal`, `masked`, `encoder-decoder`, `classifier` or `encoder`.
        tokens: The length of the text, or 0 if there was no tokenizer.
        unused: The tensors for which the class has no place.
        differences: From another model, for each module in the order in which they run.
        output_error: The relative difference of the two models' final outputs.
    """

    class_name: str
    task: str
    tokens: int
    window: int
    unused: list[str]
    differences: tuple[Difference, ...]
    loss: float | None = None
    repeat_loss: float | None = None
    kl: float | None = None
    top_token_agreement: float | None = None
    output_error: float | None = None
