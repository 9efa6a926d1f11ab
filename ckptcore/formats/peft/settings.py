"""An adapter's settings: where trainers leave them, and which of them can be merged."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from math import sqrt
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from ckptcore.containers import safetensors
from ckptcore.containers.documents import read_json
from ckptcore.errors import OptionError, SourceError, parsing, some
from ckptcore.formats.peft.files import CONFIG
from ckptcore.formats.peft.keys import Adapter, without_wrappers
from ckptcore.formats.peft.patterns import ModulePatterns
from ckptcore.report import Report
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

_HEADER_KEY = "lora_adapter_metadata"  # diffusers' place for the settings
_VERL_FOLDER, _VERL_FILE = "lora_adapter", "lora_train_meta.json"

# Keys that mean nothing for a merge, or only what the tensors show anyway. PEFT adds variants with
# each release, so any other key that is set is refused.
_HARMLESS = """
    auto_mapping enable_lora ensure_weight_tying eva_config exclude_modules inference_mode
    layers_pattern layers_to_transform lora_bias lora_dropout lora_dtype lorap_emb_lr
    lorap_lr_ratio megatron_core merge_weights modules_to_tie peft_version
    qalora_group_size runtime_config target_modules target_modules_to_tie unsloth_fixed
    use_dora
""".split()  # noqa: SIM905
_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# These starts move a part of the base into the adapter, so it fits only the base that is left.
_CHANGE_THE_BASE = re.compile(r"pissa(_niter_[0-9]+)?|olora|corda|astra|loftq|lora_ga")
_OF_THOSE = ("loftq_config", "corda_config", "astra_config", "lora_ga_config")


class LoraSettings(BaseModel):
    """The keys of adapter_config.json that a merge uses. All others are in `model_extra`."""

    model_config = ConfigDict(extra="allow", defer_build=True, allow_inf_nan=False)

    peft_type: str | None = "LORA"
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int | None = None
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], int] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    init_lora_weights: bool | str | None = True
    bias: str = "none"
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str) -> Self:
        with parsing(origin):
            return cls.model_validate(document)

    def refuse_variants(self, url: str, has_own_base: bool) -> None:
        extra, start = self.model_extra or {}, str(self.init_lora_weights).lower()
        found = [k for k, value in extra.items() if value and k not in (*_HARMLESS, *_OF_THOSE)]
        if self.peft_type != "LORA":
            found = [f"peft_type {self.peft_type}"]
        if start not in _KEEP_THE_BASE and not (has_own_base and _CHANGE_THE_BASE.fullmatch(start)):
            found.append(f"init_lora_weights {self.init_lora_weights}")
        if found:
            raise SourceError(
                f"{url} uses {some(found)}, which is not implemented.", "Merge it with PEFT."
            )

    def scale(self, name: str, rank: int, url: str) -> float:
        """The factor of the product, for a module or for a parameter that is targeted itself."""
        if (stated := self._ranks.get(name, self.r or rank)) != rank:
            raise SourceError(f"{url}: {name} has rank {rank}, but the settings say {stated}.")
        alpha = self._alphas.get(name, self.lora_alpha)
        return alpha / (sqrt(rank) if self.use_rslora else rank)

    @cached_property
    def _ranks(self) -> ModulePatterns:
        return ModulePatterns(self.rank_pattern or {})

    @cached_property
    def _alphas(self) -> ModulePatterns:
        return ModulePatterns(self.alpha_pattern or {})


Document = tuple[dict[str, Any], str]  # settings as PEFT would save them, and where they are from


def stored_settings(folders: Sequence[Folder]) -> Document | None:
    """The first adapter_config.json in `folders`."""
    inner = [f.at(urls.join(f.url, _VERL_FOLDER)) for f in folders if _VERL_FOLDER in f.entries]
    entry = _first(CONFIG, [*folders, *inner])
    return entry and (read_json(entry), entry.url)


def settings_in_header(entry: Entry, component: str) -> Document | None:
    """diffusers writes each pipeline component's settings into the safetensors header."""
    if not entry.url.endswith(".safetensors") or not (
        text := safetensors.load(entry).metadata.get(_HEADER_KEY)
    ):
        return None
    with parsing(f"The header of {entry.url}"):
        stated = json.loads(text)
        own = {k.removeprefix(component): v for k, v in stated.items() if k.startswith(component)}
        return own or dict(stated), f"the header of {entry.url}"


def find_settings(
    adapter: Adapter,
    found: Document | None,
    folders: Sequence[Folder],
    alpha: float | None,
    report: Report,
) -> Document:
    """Complete the `found` settings with verl's file, `--lora-alpha` and the tensors' shapes."""
    document, origin = found or ({}, "")
    meta = _first(_VERL_FILE, folders)
    if meta and not document.get("lora_alpha"):  # verl's own merger writes an alpha of 0
        stated = {k: v for k, v in read_json(meta).items() if k in ("r", "lora_alpha", "task_type")}
        if "lora_alpha" in stated:
            document, origin = (document or _of_shapes(adapter)) | stated, meta.url
    if alpha is not None and (document.get("lora_alpha") or alpha) != alpha:
        raise OptionError(
            f"--lora-alpha is {alpha:g}, but {origin} gives {document['lora_alpha']}.",
            "Leave the flag out, or correct the file.",
        )
    if alpha is not None:
        origin = f"{origin} and --lora-alpha" if document else "the shapes and --lora-alpha"
        document = (document or _of_shapes(adapter)) | {"lora_alpha": alpha}
    if not document:
        raise OptionError(
            f"{adapter.url} holds a LoRA adapter, but no {CONFIG}, and its alpha cannot be seen in "
            "the weights.",
            "Put the run's own file beside it, or pass --lora-alpha with the lora_alpha that it "
            "was trained with (under rsLoRA, times the root of the rank).",
        )
    if (stated_alpha := LoraSettings.parse(document, origin).lora_alpha) == 0:
        raise SourceError(
            f"{origin} gives lora_alpha as 0, under which the adapter changes nothing.",
            "Pass --lora-alpha with the value that it was trained with.",
        )
    assumed = "" if found else f". With no {CONFIG}, it is taken not to be rsLoRA or PiSSA"
    report.note(f"LoRA: alpha {stated_alpha:g}, from {origin}{assumed}")
    return document, origin


def _first(name: str, folders: Sequence[Folder]) -> Entry | None:
    return next((folder.file(name) for folder in folders if name in folder.names), None)


def _of_shapes(adapter: Adapter) -> dict[str, Any]:
    """The settings that the tensors show. Experts' factors are stacked, which hides their rank."""
    down = {m: p.get("lora_A", p.get("lora_embedding_A")) for m, p in adapter.parts.items()}
    ranks = {node.shape[0] for node in down.values() if node and node.shape}
    if len(ranks) != 1 or None in down.values() or any(m.endswith("experts") for m in down):
        raise OptionError(
            f"{adapter.url} has several ranks, stacked experts or trained tokens, which one alpha "
            f"does not describe.",
            f"Put the run's {CONFIG} beside it: `LoraConfig.save_pretrained` writes it.",
        )
    parts = {part for each in adapter.parts.values() for part in each}
    return {
        "peft_type": "LORA",
        "r": ranks.pop(),
        "target_modules": sorted(map(without_wrappers, down)),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapter.copies}) or None,
        # They may have been trained, and if not, they are the base's own.
        "bias": "all" if any(name.endswith("bias") for name in adapter.others) else "none",
        "use_dora": "lora_magnitude_vector" in parts,
        "lora_bias": "lora_B.bias" in parts,
    }
