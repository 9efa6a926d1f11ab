"""An optimizer's state by parameter, which is the same for every trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ckptcore.errors import OptionError, some
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")

Settings = dict[str, Any]


class Unmovable(OptionError):
    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(
            f"The optimizer's state cannot be moved: {reason}.",
            remedy
            or "Export the model alone with --select model, or reshard the state as it is with "
            "--to dcp --names stored.",
        )


class Parameter(NamedTuple):
    """A parameter that has never had a gradient has neither a step nor slots.

    Attributes:
        slots: The tensors of the parameter's shape, such as `exp_avg`.
    """

    group: int
    step: int | None
    slots: Mapping[str, Node]


class MasterProof(NamedTuple):
    """A weight and its rounded master, which the dedup stage must find equal."""

    name: str
    weight: Node
    rounded_master: Node


@dataclass(frozen=True)
class OptimizerState:
    """The parameters have the names that the model has at the same point of the pipeline.

    Attributes:
        groups: The settings of each group.
        masters: The exact weights, if the model has only rounded copies.
        aliases: For each tied copy in the model, the parameter that it repeats.
        holder: What stands before `state` and `param_groups` in the source.
        scheduler_step: How often the scheduler of the learning rate has stepped, if that is stored.
        samples: How many samples the run has seen, if that is stored.
    """

    groups: list[Settings]
    parameters: dict[str, Parameter]
    masters: Tensors = field(default_factory=dict)
    proofs: list[MasterProof] = field(default_factory=list)
    aliases: Mapping[str, str] = field(default_factory=dict)
    holder: str = "optimizer"
    scheduler_step: int | None = None
    samples: int | None = None

    @property
    def slot_names(self) -> list[str]:
        return sorted({slot for parameter in self.parameters.values() for slot in parameter.slots})

    @property
    def is_adam(self) -> bool:
        has_settings = all(key in group for group in self.groups for key in ADAM_SETTINGS)
        return has_settings and set(MOMENTS) <= set(self.slot_names)

    @property
    def kind(self) -> str:
        if not self.is_adam:
            return f"one with {some(self.slot_names) or 'no state'}"
        decoupled = {group.get("decoupled_weight_decay") for group in self.groups}
        return "Adam or AdamW" if None in decoupled else "AdamW" if True in decoupled else "Adam"

    @property
    def step(self) -> int:
        return max((parameter.step or 0 for parameter in self.parameters.values()), default=0)

    @property
    def schedule_position(self) -> int:
        return self.step if self.scheduler_step is None else self.scheduler_step

    def members(self, group: int) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.group == group]

    def slot(self, slot: str) -> dict[str, Node]:
        return {name: p.slots[slot] for name, p in self.parameters.items() if slot in p.slots}

    def moment(self, name: str, slot: str, weight: Node) -> Node:
        """A moment in fp32. Adam begins with zeros."""
        stored = self.parameters[name].slots.get(slot) if name in self.parameters else None
        return cast(stored, F32) if stored else Fill(F32, weight.shape)

    def require_plain_adam(self, trainer: str) -> None:
        """For a trainer that keeps only Adam's two moments, and one step for all parameters."""
        if not self.is_adam or set(self.slot_names) != set(MOMENTS):
            raise Unmovable(f"it has {some(self.slot_names)}, and {trainer} takes Adam's moments")
        if behind := [n for n, p in self.parameters.items() if p.slots and p.step != self.step]:
            raise Unmovable(
                f"{some(behind, 2)} is not at step {self.step}, and {trainer} has only one step"
            )
        if any(g.get("maximize") or g.get("bias_correction") is False for g in self.groups):
            raise Unmovable(
                f"it has maximize on or bias_correction off, which {trainer} would undo"
            )

    def translated(self, translate: Callable[[Tensors], Tensors], weights: Tensors) -> Self:
        """The state under the names and in the layout that `translate` gives to `weights`.

        Parameters that differ in group, step or slots are translated apart, so none are joined.
        """
        alike: dict[tuple[int, int | None, tuple[str, ...]], list[str]] = {}
        for name, (group, step, own) in self.parameters.items():
            alike.setdefault((group, step, tuple(sorted(own))), []).append(name)
        parameters: dict[str, Parameter] = {}
        for (group, step, slot_names), names in alike.items():
            slots = {
                slot: translate({name: self.parameters[name].slots[slot] for name in names})
                for slot in slot_names
            }
            new_names = next(iter(slots.values()), None) or translate(
                {name: weights[name] for name in names if name in weights}
            )
            for name in new_names:
                if name in parameters:
                    raise Unmovable(f"the parts of {name} differ in their group or their step")
                parameters[name] = Parameter(group, step, {s: slots[s][name] for s in slots})
        return replace(self, parameters=parameters)
