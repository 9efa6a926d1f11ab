"""A Megatron run's arguments as its own settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import ExtractedModel, Statement, TrainerSettings
from ckptcore.formats.megatron import NAMING, keys, to_config
from ckptcore.formats.megatron.args import Args
from ckptcore.report import Report
from ckptcore.tensors.node import Tensors


@dataclass(frozen=True)
class MegatronRun(TrainerSettings):
    """`fields` are parsed only when the model is wanted, so that any run can be resharded."""

    url: str
    fields: dict[str, Any]
    naming = NAMING
    extracts_model = True

    @property
    def is_stored(self) -> bool:
        return True

    @cached_property
    def args(self) -> Args:
        return Args.parse(self.fields, self.url)

    def extract_model(self, stored: Tensors) -> ExtractedModel:
        self.args.refuse_unhandled(self.url)
        return keys.extract_model(stored, self.args)

    def make_config(self, tensors: Tensors, overrides: Config, report: Report) -> dict[str, Any]:
        config = to_config.make_config(to_config.Trained(self.url, tensors, self.args), overrides)
        report.note("Config: made from Megatron's arguments")
        return config

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        if not self.args.num_layers:
            report.warn(
                f"{self.url} does not have the run's settings, so config.json is not held against "
                "them, and neither rotary_interleaved nor zero-centred norms would be noticed."
            )
        return to_config.statements(to_config.Trained(self.url, tensors, self.args), config)
