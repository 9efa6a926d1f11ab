"""How a format tells the pipeline what it knows about the model, beside the tensors."""

from typing import Any, NamedTuple

from ckptcore.checkpoint.adapter import NamedBase, NativeAdapter
from ckptcore.checkpoint.config import Config
from ckptcore.report import Report
from ckptcore.tensors.node import Node, Tensors


class Statement(NamedTuple):
    """A file says that the model was trained with `value` for the config's `key`.

    Attributes:
        origin: Who says so, as a message should name it.
        is_size: Whether the key decides the layout of tensors, so that no other value can be set.
    """

    key: str
    value: Any
    origin: str
    is_size: bool = False


class ExtractedModel(NamedTuple):
    """A model's tensors, and the stored names that they were made of."""

    stored_names: list[str]
    tensors: dict[str, Node]


class TrainerSettings:
    """A run's own settings. This base class is for the formats that store none.

    Attributes:
        naming: The trainer's naming that models in this format usually have.
        extracts_model: Whether only `extract_model` can find the model among the stored tensors.
    """

    naming: str | None = None
    extracts_model = False

    @property
    def is_stored(self) -> bool:
        """Whether the checkpoint has any settings of its own."""
        return False

    def config_of_run(self, stored: Tensors, config: Config, report: Report) -> Config:
        """The part of a given config that this run has trained."""
        return config

    def extract_model(self, stored: Tensors, config: Config) -> ExtractedModel:
        """`config` is empty if the model has none."""
        raise NotImplementedError

    @property
    def named_base(self) -> NamedBase | None:
        """None unless the checkpoint has an adapter under the trainer's own names."""
        return None

    def extract_adapter(self, tensors: Tensors) -> NativeAdapter:
        """The adapter among the model's `tensors`, for a run that has a `named_base`."""
        raise NotImplementedError

    def unknown_settings(self) -> list[str]:
        """The settings that are turned on, and of which nobody has recorded what they do."""
        return []

    def make_config(
        self, tensors: Tensors, overrides: Config, report: Report
    ) -> dict[str, Any] | None:
        """A config.json for a model that has none. `overrides` are the values of `--set`."""
        return None

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        """What the settings say, under the keys of `config`."""
        return []
