"""What a check of names and shapes is asked, and what it answers."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from ckptcore.report import Message
from ckptcore.tensors.boxes import Shape

Basis = Literal["family", "transformers", "diffusers", "nothing"]

OTHER_CONFIG = (
    "If config.json is another model's, give this model's own with --assets. If the wrong one "
    "lies beside the checkpoint, add --prefer-assets."
)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Shapes(_Frozen):
    """The shapes of a model's tensors.

    Attributes:
        packed: Quantized weights, whose stored shape is not that of the weight.
        untrained: Tensors of integers or truth values, such as masks, which no training changes.
    """

    shapes: dict[str, Shape]
    packed: list[str] = []
    untrained: list[str] = []


class CheckRequest(_Frozen):
    """Asks whether an export is the model of `config`, and says what the job may be excused.

    Attributes:
        whole: The model before filters and renames.
        written: The tensors that are written, if those differ from `whole`.
        is_lenient: The job copies whatever there is, so a mismatch is only a warning.
        shapes_inferred: A tensor that is too small means a lost rank, even if the job is lenient.
        is_custom: The model has code of its own, which may have other tensors than the class.
        is_part: The job names the tensors that it wants, so others may be missing.
        is_renamed: The job renames, so the source's names may be anything.
        loader_fits: Whether the target's loaders take the export's names. None means unknown.
        needs_all: The loader wants even the tensors that transformers does without.
        unscaled: Quantized weights whose scales the job leaves out.
    """

    url: str
    config: dict[str, Any]
    class_name: str
    whole: Shapes
    written: Shapes | None = None
    is_lenient: bool = False
    shapes_inferred: bool = False
    is_custom: bool = False
    is_part: bool = False
    is_renamed: bool = False
    loader_fits: bool | None = True
    needs_all: bool = False
    unscaled: list[str] = []


class Mismatches(NamedTuple):
    """How a model's tensors differ from those that its config calls for.

    Attributes:
        misshapen: For each name, the shape that the tensor has and the shape that it should have.
        beyond: The `surplus` tensors that belong to more layers or experts than the config has.
        unused: Tensors that are missing, but that the model does without.
        total: How many tensors the model should have.
    """

    missing: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]
    surplus: list[str]
    beyond: list[str]
    unused: list[str]
    total: int

    @property
    def is_foreign(self) -> bool:
        """Whether most names on each side are unknown to the other side."""
        return min(len(self.missing), len(self.surplus)) > self.total - len(self.missing)


class CheckResult(_Frozen):
    """What the names and shapes were checked against, and whether the export loads as a model."""

    checked: Basis = "nothing"
    loads: bool | None = None
    warnings: list[Message] = []
