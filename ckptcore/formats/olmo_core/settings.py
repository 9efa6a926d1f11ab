"""What OLMo-core's own config.json tells the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.checkpoint.settings import Statement, TrainerSettings
from ckptcore.containers.documents import read_json
from ckptcore.errors import OptionError, SourceError, Unsupported, parsing, some
from ckptcore.formats.olmo_core import sections
from ckptcore.formats.olmo_core.step_folder import WEIGHTS
from ckptcore.formats.olmo_core.to_config import SLIDING, to_config, trained_settings
from ckptcore.models.evidence import settings_of
from ckptcore.report import Report
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Tensors

_FILE = "config.json"
_MODEL_TYPES = ("olmo2", "olmo3")
_SIZES = ("model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SHOWN_BY_WEIGHTS = ("vocab_size", "tie_word_embeddings")
# If a config leaves one of these out, transformers takes a default that nothing would be held to.
_NEEDED = ("rope_theta", "rms_norm_eps", "hidden_act", "layer_types", "sliding_window")
# transformers 5 gives the layers with a window this base, whatever a plain `rope_theta` says.
_USUAL_BASE = 500_000


@dataclass(frozen=True)
class OlmoCoreRun(TrainerSettings):
    """`experiment` is the content of the config.json at `url`."""

    experiment: dict[str, Any]
    url: str
    naming = "olmo_core"

    @property
    def is_stored(self) -> bool:
        return True

    def unknown_settings(self) -> list[str]:
        """Another kind of model has many, but it is refused by name if it is to be translated."""
        with parsing(self.url):
            model = self.experiment["model"]
            return [] if sections.unsupported_settings(model) else sections.unknown_settings(model)

    def make_config(self, tensors: Tensors, overrides: Config, report: Report) -> dict[str, Any]:
        with parsing(self.url):
            try:
                config = to_config(self.experiment)
            except Unsupported as error:
                raise OptionError(
                    f"{self.url} is not supported: {error}.",
                    "--to dcp reshards it under its own names.",
                ) from error
        report.note(f"Config: made from {self.url}")
        if "max_position_embeddings" not in config | dict(overrides):
            report.warn(
                f"{self.url} states no sequence length, so the model gets transformers' default.",
                "Pass --set max_position_embeddings=LENGTH.",
            )
        return config

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        if config.get("model_type") not in _MODEL_TYPES:
            return []  # such a model is refused for its names, unless --source-names has rules
        with parsing(self.url):
            trained = trained_settings(self.experiment["model"])
        stated = settings_of(config)
        if SLIDING in trained["layer_types"]:
            trained = {
                "model_type": "olmo3",
                "rope_local_base_freq": trained["rope_theta"],
            } | trained
        elif config["model_type"] == "olmo2":
            del trained["layer_types"]
        if trained["rope_scaling"] and "attention_factor" in (stated.get("rope_scaling") or {}):
            yarn = trained["rope_scaling"]
            yarn["attention_factor"] = 1 + log(yarn["factor"]) / 10  # also transformers' default
        if trained.get("model_type", config["model_type"]) == config["model_type"]:
            self._require_stated(trained, stated)
        kept = {key: value for key, value in trained.items() if key not in _SHOWN_BY_WEIGHTS}
        return [Statement(k, value, self.url, is_size=k in _SIZES) for k, value in kept.items()]

    def _require_stated(self, trained: dict[str, Any], stated: dict[str, Any]) -> None:
        is_usual_base = trained["rope_theta"] == _USUAL_BASE
        needed = _NEEDED if is_usual_base else (*_NEEDED, "rope_local_base_freq")
        if unstated := [key for key in needed if key in trained and key not in stated]:
            raise SourceError(
                f"The model's config.json leaves out {some(unstated)}, which {self.url} states.",
                "Add them with --set, or leave that config.json out to have one made.",
            )


class UndescribedRun(TrainerSettings):
    """A step folder without OLMo-core's config.json."""

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        report.warn(
            f"OLMo-core's own {_FILE} is not beside {WEIGHTS}/, so nothing shows where the norms "
            "are, which layers have a sliding window, or the rotary base.",
            "Make sure that the config is this model's own.",
        )
        return []


def find_settings(folders: Sequence[Folder]) -> TrainerSettings | None:
    """The first config.json in `folders` that is OLMo-core's."""
    for folder in folders:
        if _FILE in folder.names:
            experiment = read_json(entry := folder.file(_FILE))
            if lookup(experiment, "model.d_model") and lookup(experiment, "model.block"):
                return OlmoCoreRun(experiment, entry.url)
    return UndescribedRun() if any(urls.name(each.url) == WEIGHTS for each in folders) else None
