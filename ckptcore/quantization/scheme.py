"""The record that describes a quantization scheme: its config, its layout, its reader and writers.

In this package, `settings` is always the `quantization_config` of a model's config.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dtypes import U8, DType
from ckptcore.tensors.encoding import WHOLE, Encoding
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import Parts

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

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            raise Misfit(f"{self.name} does not fit its scheme: {misfit}") from None

    def check_part(self, part: str, *allowed: Shape) -> None:
        """Raise `Misfit` if the weight has this part in none of the allowed shapes.

        Dims of size 1 are ignored, since writers differ in whether they keep those dims.
        """
        if part in self.parts and squeeze(self.parts[part].shape) not in map(squeeze, allowed):
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
            raise Misfit(
                f"its part {part} is {list(self.parts[part].shape)} and should be {wanted}"
            )


def take_weights(tensors: Stored, ending: str, parts: Sequence[str]) -> list[QuantizedWeight]:
    """Take out each module's tensor called `ending`, with those of `parts` that the module has.

    A module that lacks the first of `parts` is left.
    """
    modules = [name.removesuffix(ending) for name in tensors if name.endswith(f".{ending}")]
    return [
        QuantizedWeight(
            module + ending,
            tensors.pop(module + ending),
            {part: tensors.pop(module + part) for part in parts if module + part in tensors},
        )
        for module in modules
        if module + parts[0] in tensors
    ]


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Unquantized(NamedTuple):
    """The modules that stay unquantized, under each name that a loader or an engine has for them.

    Attributes:
        holders: The modules that hold others, of which none is quantized, such as a vision tower.
    """

    modules: list[str]
    holders: list[str]


@dataclass(frozen=True)
class Recipe:
    """One way to write a scheme, such as one value of `--quantize`.

    Attributes:
        name_parts: Gives the tensors that take the place of a weight, from the weight's name, its
            shape and its quantized parts.
        settings: Gives the `quantization_config`.
        words: The dtype into which codes of 4 bits are packed.
        dims: Of the weights that it takes. Stacked experts have 3, and count as one tall matrix.
        transposes: Whether the last two dims of a weight are exchanged first.
        misread_experts: What transformers does wrong with a mixture's experts, if anything.
        needs_bf16: Whether transformers can run the scheme only in a bf16 model.
    """

    encoding: Encoding
    name_parts: Callable[[str, Shape, Parts], Stored]
    settings: Callable[[Encoding, Unquantized], dict[str, Any]]
    words: DType = U8
    dims: tuple[int, ...] = (2,)
    transposes: bool = False
    misread_experts: str = ""
    needs_bf16: bool = False

    def oriented(self, weight: Node) -> Node:
        """The weight with its inputs in the last dim."""
        return transpose(weight, 1, 2) if self.transposes else weight

    def fits(self, shape: Shape) -> bool:
        """Whether a weight is a whole number of blocks."""
        sides = shape[:-3:-1] if self.transposes else shape[-2:]
        pairs = zip(sides, self.encoding.block, strict=True)
        return all(side == WHOLE or size % side == 0 for size, side in pairs)


class Likeness(NamedTuple):
    """How to write a model like one that has certain settings.

    Attributes:
        recipes: One for each kind of weight that the settings have.
        covers: Whether the settings quantize a module, which they name as its loader does.
        list_key: The key of the settings that lists the unquantized modules.
        name_holder: Gives that list's entry for a module and all that it holds.
        has_static_scales: Whether the model needs scales for its activations or its cache.
    """

    recipes: list[Recipe]
    covers: Callable[[str], bool]
    list_key: str
    name_holder: Callable[[str], str] = str
    has_static_scales: bool = False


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
        like: Says how to write the scheme with given settings, for `--quantize like-base`. It may
            raise `UnknownVariant`.
    """

    method: str
    plain_shape: Callable[[QuantizedWeight, Config], Shape]
    read: Callable[[Stored, Config], PlainWeights] | None = None
    code_endings: tuple[str, ...] = ("",)
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    like: Callable[[Config], Likeness] | None = None
