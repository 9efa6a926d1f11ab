"""The record that describes a quantization scheme: its config, its layout, its reader and writers.

In this package, `settings` is always the `quantization_config` of a model's config.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node

Stored = dict[str, Node]
PlainWeights = Iterator[tuple[str, Node]]


class UnknownVariant(Exception):
    """The settings or tensors are of a variant that the scheme's module does not know."""


class Misfit(Exception):
    """The tensors of one quantized weight contradict each other or the settings."""


class QuantizedWeight(NamedTuple):
    """The tensors that stand for one weight.

    Attributes:
        name: The name of `codes`.
        parts: The scales and other tensors, by what follows the module's name, such as `qzeros`.
    """

    name: str
    codes: Node
    parts: Mapping[str, Node]

    def require(self, part: str) -> Node:
        if part not in self.parts:
            raise Misfit(f"its part {part} is missing")
        return self.parts[part]

    def check_part(self, part: str, *allowed: Shape) -> None:
        """Raise `Misfit` if the weight has this part in none of the allowed shapes.

        Dims of size 1 are ignored, since writers differ in whether they keep those dims.
        """
        if part in self.parts and squeeze(self.parts[part].shape) not in map(squeeze, allowed):
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
            raise Misfit(
                f"its part {part} is {list(self.parts[part].shape)} and should be {wanted}"
            )


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True)
class Recipe:
    """One way to write a scheme, which is one value of `--quantize`.

    Attributes:
        quantize: Gives the tensors that take the place of one named weight.
        settings: Gives the `quantization_config`, from the modules that stay unquantized.
        block: A weight is quantized only if it is a whole number of these blocks.
    """

    quantize: Callable[[str, Node], Stored]
    settings: Callable[[list[str]], dict[str, Any]]
    block: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Scheme:
    """All that is known of one `quant_method`.

    Attributes:
        plain_shape: Gives the shape of the weight that some codes stand for. It raises `Misfit` if
            the shapes of the codes and their parts disagree, and may raise `UnknownVariant`.
        read: Takes the tensors that it understands out of the dict, and yields the plain weights.
            None means that `--dequantize` refuses the scheme.
        code_endings: What the name of a tensor of codes may end with.
        recipes: The ways to write the scheme, by their values of `--quantize`.
    """

    method: str
    plain_shape: Callable[[QuantizedWeight, Config], Shape]
    read: Callable[[Stored, Config], PlainWeights] | None = None
    code_endings: tuple[str, ...] = ("",)
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
