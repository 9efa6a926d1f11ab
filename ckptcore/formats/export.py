"""What a target is given to write."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ckptcore.checkpoint.optimizer.state import OptimizerState
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.checkpoint.state import State
from ckptcore.errors import CkptError
from ckptcore.models.model import SideFiles
from ckptcore.models.ties import Tie
from ckptcore.report import Report
from ckptcore.tensors.node import Node


@dataclass(kw_only=True)
class Export(State):
    """The entries of an export under their names there, and the files that go with them.

    Attributes:
        naming: The value of `--names` that the model's tensors have.
        config: Empty if the export has no config.json.
        adapter_config: Set if the export is an adapter alone.
        adapters: A digest of each adapter that is merged into the weights.
        settings: The source's own settings, for a target of the same format.
        subfolders: The subfolder of each top-level key, if the export is a trainer's step folder.
        prefix: What stands before the model's names, if the model lies in a training state.
        model_names: The model's own name for each tensor that belongs to the model.
        ties: The tied copies that are left out. Dedup proves that each equals the weight kept.
        left_out: Names that the naming has no use for, such as those of the tied copies.
        optimizer: Set if the optimizer is moved with the model. Its slots are among `tensors` too.
        refusals: Entries that would make the export wrong, each with its error. The check raises
            the error unless a filter has dropped the entry.
    """

    naming: str
    config: dict[str, Any]
    side_files: SideFiles
    adapter_config: dict[str, Any] | None
    adapters: tuple[str, ...]
    settings: TrainerSettings
    subfolders: Mapping[str, str]
    prefix: str
    model_names: dict[str, str]
    ties: list[Tie]
    left_out: list[str]
    optimizer: OptimizerState | None = None
    refusals: dict[str, CkptError] = field(default_factory=dict)
    report: Report

    @property
    def model_tensors(self) -> dict[str, Node]:
        """The model's tensors under the model's own names."""
        return {own: self.tensors[name] for name, own in self.model_names.items()}

    def subfolder_of(self, name: str) -> str:
        """The subfolder that an entry belongs in. A renamed entry goes with the model."""
        return self.subfolders.get(name.partition(".")[0]) or next(iter(self.subfolders.values()))

    def renamed(self, names: Mapping[str, str]) -> Self:
        model_names = {
            new: own if new == name else new.removeprefix(self.prefix)
            for name, own in self.model_names.items()
            if (new := names.get(name))
        }
        refusals = {names[name]: error for name, error in self.refusals.items() if name in names}
        return replace(super().renamed(names), model_names=model_names, refusals=refusals)
