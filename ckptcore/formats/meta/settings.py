"""What Meta's params.json tells the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import Statement, TrainerSettings
from ckptcore.containers.documents import read_json
from ckptcore.errors import OptionError, some
from ckptcore.formats.meta import params as meta_params
from ckptcore.formats.meta.split import NAMING
from ckptcore.models.evidence import settings_of
from ckptcore.report import Report
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Tensors

_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SCALARS = (bool, int, float)


@dataclass(frozen=True)
class MetaSettings(TrainerSettings):
    """`params` is empty if the checkpoint has no params.json. `url` is that of the file."""

    params: dict[str, Any]
    url: str = ""
    is_own: bool = True  # false if the file only lies beside a checkpoint of another format
    naming = NAMING

    @property
    def is_stored(self) -> bool:
        return bool(self.params)

    def make_config(
        self, tensors: Tensors, overrides: Config, report: Report
    ) -> dict[str, Any] | None:
        if not self.params:
            return None
        if unknown := meta_params.unknown_keys(self.params):
            raise OptionError(
                f"{self.url} sets {some(unknown)}, which a Llama's config.json cannot express.",
                "Pass --assets with a folder that has the model's own config.json.",
            )
        report.note("Config: made from params.json and what is known of that Llama release")
        return meta_params.to_config(self.params, tensors)

    def statements(self, tensors: Tensors, config: Config, report: Report) -> list[Statement]:
        if not self.params:
            return []
        trained = meta_params.to_config(self.params, tensors)
        keys = [*_SIZES, "rope_theta", *(["rms_norm_eps"] if "norm_eps" in self.params else [])]
        # Mistral and others add keys to params.json, some of them under transformers' own names.
        added, settings = meta_params.unknown_keys(self.params), settings_of(config)
        shared = [key for key in added if key in settings and type(self.params[key]) in _SCALARS]
        if unknown := [key for key in added if key not in shared]:
            report.warn(
                f"{self.url} sets {some(unknown)}, which no Llama release has. config.json cannot "
                "be checked against those keys, and they may also decide its rope_scaling.",
                "Make sure that config.json is this model's own.",
            )
        elif self._decides_scaling(config):
            keys.append("rope_scaling")
        stated = {key: trained[key] for key in keys} | {key: self.params[key] for key in shared}
        return [Statement(k, value, self.url, is_size=k in _SIZES) for k, value in stated.items()]

    def _decides_scaling(self, config: Config) -> bool:
        # `use_scaled_rope` alone does not say the factor, which differs between releases.
        is_open = self.params.get("use_scaled_rope") and "rope_scaling_factor" not in self.params
        scaling = settings_of(config).get("rope_scaling") or {}
        return not (is_open and scaling.get("rope_type") == "llama3")


def find_settings(folders: Sequence[Folder]) -> MetaSettings | None:
    """The first params.json in `folders`."""
    for folder in folders:
        if meta_params.FILE in folder.names:
            entry = folder.file(meta_params.FILE)
            return MetaSettings(
                meta_params.parse(read_json(entry), entry.url), entry.url, is_own=False
            )
    return None
