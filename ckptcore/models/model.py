"""A model: its tensors as the source names them, and the way to their published names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.models.architecture import Architecture, identify
from ckptcore.models.names.naming import FamilyNaming, Naming, in_naming
from ckptcore.models.names.translation import Translation, rename
from ckptcore.models.names.wrappers import Prefix
from ckptcore.quantization import detect
from ckptcore.storage.base import Entry
from ckptcore.tensors.node import Node, Tensors

SideFiles = Mapping[str, Entry | bytes]  # by name: a file to copy, or the content to write


@dataclass(frozen=True)
class Model:
    """Names are translated only when a step asks for the published ones.

    So a model whose family is unknown can still be resharded, or merged with one of its kind.

    Attributes:
        url: For messages.
        stored: The tensors under the source's names.
        naming: The trainer's naming of `stored`. None means transformers', live or published.
        prefix: What a wrapper has put before the names in `stored`.
        settings: The settings of the run that the weights come from.
        side_files: The tokenizer and the other files that go with the weights.
        adapter_config: Set if the tensors are an adapter alone, without its base.
        adapters: A digest of each adapter that has been merged into the weights.
    """

    url: str
    stored: Tensors
    architecture: Architecture
    naming: Naming | None = None
    prefix: Prefix = field(default_factory=Prefix)
    settings: TrainerSettings = field(default_factory=TrainerSettings)
    side_files: SideFiles = field(default_factory=dict)
    adapter_config: dict[str, Any] | None = None
    adapters: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        """Empty if the model has none."""
        return self.architecture.config

    @cached_property
    def trainer(self) -> FamilyNaming | None:
        """The rules of `naming` for this model. Raises if the naming does not have its family."""
        return (
            in_naming(self.architecture, self.naming, self.url, self.stored)
            if self.naming
            else None
        )

    @cached_property
    def as_saved(self) -> Translation:
        """The tensors under their published names, in any older spelling that the source has."""
        unwrapped = rename(self.stored, self.prefix.apply)
        if self.trainer:
            return unwrapped.then(self.trainer.to_published)
        saved = unwrapped.then(self.architecture.pretrained.to_published)
        if scaled := detect.among(saved.rearranged, unwrapped.tensors):
            failed = dict.fromkeys(scaled, "it is quantized, and its scales would not follow it")
            return Translation(unwrapped.tensors, unwrapped.steps, failed)
        return saved

    @cached_property
    def published(self) -> Translation:
        """The tensors under today's published names, which are the same for every source."""
        return self.as_saved.then(self.architecture.pretrained.modernize)

    @cached_property
    def with_tied_copies(self) -> dict[str, Node]:
        """The published tensors, with each tied weight under all of its names."""
        return self.architecture.ties.add_copies(self.published.tensors)

    def is_trainers_own(self, name: str) -> bool:
        """Whether a name of `published` is a buffer or table that only the trainer has."""
        if self.trainer is None:
            return False
        return name in self.trainer.unplaced or self.trainer.naming.is_derived(name)

    def is_no_weight(self, name: str) -> bool:
        """Whether a name of `published` is surely absent from transformers' loaded model."""
        architecture = self.architecture
        if self.is_trainers_own(name):
            return True
        if architecture.shapes is not None:
            return name not in architecture.shapes and architecture.pretrained.is_ignored(name)
        return architecture.is_known and architecture.pretrained.is_old_buffer(name)

    def with_published(self, published: Tensors) -> Self:
        """The model with these published tensors, which get the source's spelling again."""
        known = self.published.tensors
        new = {name: node for name, node in published.items() if name not in known}
        if self.trainer:
            new = self.trainer.from_published(new).tensors
        stored = self.published.back({n: node for n, node in published.items() if n in known})
        return replace(self, stored=stored | {self.prefix.strip + n: t for n, t in new.items()})

    def with_config(self, config: Config) -> Self:
        if config == self.config:
            return self
        return self.with_architecture(identify(config, () if self.naming else self.stored))

    def with_architecture(self, architecture: Architecture) -> Self:
        prefix = self.prefix if self.naming else architecture.prefix_in(self.stored)
        return replace(self, architecture=architecture, prefix=prefix)
