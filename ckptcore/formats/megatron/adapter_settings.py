"""The settings of a LoRA run in Megatron: where each trainer keeps them, and which can be merged.

| Trainer         | The settings are in                                      |
|-----------------|----------------------------------------------------------|
| Megatron-Bridge | `peft` in run_config.yaml                                |
| verl            | the adapter_config.json of the PEFT copy that it exports |
| ms-swift        | the checkpoint's `args`                                  |
"""

from dataclasses import dataclass, field
from math import sqrt
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ckptcore.checkpoint.adapter import NamedBase
from ckptcore.containers.documents import read_json, read_yaml
from ckptcore.errors import SourceError, parsing, some
from ckptcore.formats.megatron.folders import RUN_CONFIG, VERL_COPY
from ckptcore.formats.peft.files import CONFIG
from ckptcore.formats.peft.settings import LoraSettings
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder

MERGE_IN_TRAINER = "Merge the adapter with its trainer, or give the trainer's own PEFT export."

_BRIDGE_KINDS = ("megatron.bridge.peft.lora.LoRA", "megatron.bridge.peft.lora.VLMLoRA")
# Bridge's settings that only matter in training, or whose effect the tensors show. Bridge adds
# variants with each release, so any other setting that is turned on is refused.
_BRIDGE_HARMLESS = """
    _target_ a2a_experimental alpha canonical_mapping dim dropout dropout_position exclude_modules
    freeze_language_model freeze_vision_model freeze_vision_projection lora_A_init_method
    lora_B_init_method lora_dtype normalize_moe_lora params_to_save
    sequence_parallel_input_regather share_expert_adapters target_modules
    use_transformer_engine_op_fuser
""".split()  # noqa: SIM905
_SWIFT_PLAIN = {"tuner_type": "lora", "train_type": "lora", "lora_bias": "none"}


class Scale(BaseModel):
    """The update is `alpha / rank` times the product. A field is None if the run does not say."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)

    rank: int | None = Field(None, gt=0)
    alpha: float | None = Field(None, gt=0)


@dataclass(frozen=True)
class AdapterSettings:
    """A run that stores no settings for its adapter. The subclasses are for those that do.

    `stated` is judged only when the adapter is wanted, so that any run can be resharded.
    """

    origin: str
    stated: dict[str, Any] = field(default_factory=dict)
    base: NamedBase = field(default_factory=NamedBase)

    def scale(self) -> Scale:
        """Raises if the settings are of a kind of adapter that is not plain LoRA."""
        return Scale()

    def _parse(self, rank: Any, alpha: Any) -> Scale:
        with parsing(self.origin):
            return Scale(rank=rank, alpha=alpha)

    def _refuse(self, variants: list[str]) -> None:
        if variants:
            raise SourceError(
                f"By {self.origin}, the adapter uses {some(variants)}, which is not implemented.",
                MERGE_IN_TRAINER,
            )


class _OfBridge(AdapterSettings):
    def scale(self) -> Scale:
        stated, kind = self.stated, str(self.stated.get("_target_"))
        self._refuse([] if kind in _BRIDGE_KINDS else [kind])
        self._refuse([k for k in stated if k not in _BRIDGE_HARMLESS and _is_on(stated[k])])
        return self._parse(stated.get("dim"), stated.get("alpha"))


class _OfVerl(AdapterSettings):
    def scale(self) -> Scale:
        settings = LoraSettings.parse(self.stated, self.origin)
        settings.refuse_variants(self.origin, has_own_base=False)
        self._refuse([k for k in ("use_dora", "use_rslora", "alpha_pattern") if self.stated.get(k)])
        return self._parse(settings.r, self.stated.get("lora_alpha") or None)


class _OfSwift(AdapterSettings):
    def scale(self) -> Scale:
        stated = self.stated
        odd = [
            name for name, plain in _SWIFT_PLAIN.items() if stated.get(name) not in (None, plain)
        ]
        odd += ["use_dora"] if _is_on(stated.get("use_dora")) else []
        self._refuse([f"{name}={stated[name]}" for name in odd])
        scale = self._parse(stated.get("lora_rank"), stated.get("lora_alpha"))
        if not (scale.rank and scale.alpha and _is_on(stated.get("use_rslora"))):
            return scale
        # As plain LoRA, because PEFT scales rsLoRA wrongly when it fuses the experts' gate and up.
        return Scale(rank=scale.rank, alpha=scale.alpha * sqrt(scale.rank))


def find_adapter_settings(folder: Folder, fields: dict[str, Any]) -> AdapterSettings:
    """`folder` holds the adapter's tensors, and `fields` are the run's other settings."""
    found = _of_bridge(folder, fields) or _of_verl(folder) or _of_swift(folder, fields)
    return found or AdapterSettings(folder.url)


def _of_swift(folder: Folder, args: dict[str, Any]) -> AdapterSettings | None:
    if "lora_rank" not in args:
        return None
    release = _text(args, "model_dir") or _text(args, "model")
    weights = _text(args, "mcore_model") or _text(args, "load") or release  # `load` up to 3.12
    return _OfSwift(f"the run's arguments in {folder.url}", args, NamedBase(weights, release))


def _of_bridge(folder: Folder, model: dict[str, Any]) -> AdapterSettings | None:
    if RUN_CONFIG not in folder.names:
        return None
    entry = folder.file(RUN_CONFIG)
    document = read_yaml(entry)
    if not isinstance(peft := document.get("peft"), dict):
        return None
    paths = document.get("checkpoint")
    base = NamedBase(
        weights=_text(paths, "pretrained_checkpoint"),
        release=_text(model, "hf_model_id"),
        working_folder=_working_folder(urls.parent(folder.url), _text(paths, "save")),
    )
    return _OfBridge(entry.url, peft, base)


def _working_folder(run: str, save: str | None) -> str | None:
    """A run that saved to the relative path `save` was started that far above its own folder."""
    ending = "/" + (save or "").removeprefix("./").rstrip("/")
    return run.removesuffix(ending) if run.endswith(ending) else None


def _of_verl(folder: Folder) -> AdapterSettings | None:
    url, inputs = urls.join(urls.parent(folder.url), *VERL_COPY, CONFIG), folder.inputs
    if urls.name(folder.url) != "dist_ckpt" or not (
        entry := inputs.allows(url) and inputs.stat(url)
    ):
        return None
    document = read_json(inputs.use(entry))
    name = _text(document, "base_model_name_or_path")
    return _OfVerl(url, document, NamedBase(name, name))


def _text(section: Any, key: str) -> str | None:
    value = section.get(key) if isinstance(section, dict) else None
    return value if value and isinstance(value, str) else None


def _is_on(value: Any) -> bool:
    """A YAML file's scalars are read as text."""
    return bool(value) and str(value).lower() not in ("false", "0", "0.0")
