"""What a Megatron run's settings tell the pipeline."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptcore.checkpoint.adapter import NamedBase, NativeAdapter
from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import ExtractedModel, Statement, TrainerSettings
from ckptcore.formats.megatron import NAMING, allow_list, keys, to_config
from ckptcore.formats.megatron.adapters import AdapterRun
from ckptcore.formats.megatron.args import Args
from ckptcore.models.architecture import identify
from ckptcore.models.text_only import text_config_of
from ckptcore.report import Report
from ckptcore.tensors.node import Tensors


@dataclass(frozen=True)
class MegatronRun(TrainerSettings):
    """`fields` are parsed only when the model is wanted, so that any run can be resharded."""

    url: str
    fields: dict[str, Any]
    common: dict[str, Any]
    adapter: AdapterRun | None = None
    naming = NAMING
    extracts_model = True

    @property
    def is_stored(self) -> bool:
        return True

    @cached_property
    def args(self) -> Args:
        return Args.parse(self.fields, self.url)

    def config_of_run(self, stored: Tensors, config: Config, report: Report) -> Config:
        """slime trains the language model of a vision-language release by itself."""
        family = identify(config).family
        if not (family and family.parts and keys.is_text_only(stored)):
            return config
        text = text_config_of(config) | {"model_type": family.text.model_type}
        if not (name := identify(text).name or "").endswith("ForCausalLM"):
            return config
        report.note(f"Config: that of {name}, since the run has no vision tower")
        return text | {"architectures": [name]}

    def extract_model(self, stored: Tensors, config: Config) -> ExtractedModel:
        architecture = identify(config)
        allow_list.require_plain(self.fields, self.args, architecture.family, self.url)
        return keys.extract_model(stored, self.args, architecture)

    @property
    def named_base(self) -> NamedBase | None:
        return self.adapter.named_base if self.adapter else None

    def extract_adapter(self, tensors: Tensors) -> NativeAdapter:
        assert self.adapter
        return self.adapter.extract(tensors, self.args)

    def unknown_settings(self) -> list[str]:
        return allow_list.unknown_settings(self.fields)

    def make_config(self, tensors: Tensors, overrides: Config, report: Report) -> dict[str, Any]:
        model = to_config.TrainedModel(self.url, tensors, self.args)
        config = to_config.make_config(model, overrides)
        report.note("Config: made from Megatron's arguments")
        return config

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        if not self.args.num_layers:
            report.warn(
                f"No file at {self.url} has the run's model settings, so config.json is not "
                "checked against them. A run with rotary_interleaved or zero-centred norms would "
                "give a wrong model.",
                "If the trainer wrote a settings file, keep that file where the trainer put it.",
            )
        return to_config.statements(to_config.TrainedModel(self.url, tensors, self.args), config)
