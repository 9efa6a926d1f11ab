"""The files of an adapter's folder, and what must become of each."""

import re

from ckptcore.errors import SourceError, some
from ckptcore.storage.folder import Folder

CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Weights that LLaVA's scripts and ms-swift train in full beside an adapter. They are merged.
TRAINED_BESIDE = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")
# LLaMA-Factory's value head, which no class of transformers has. The file is carried as it is.
VALUE_HEADS = ("value_head.safetensors", "value_head.bin")
SIDE_WEIGHTS = (*TRAINED_BESIDE, *VALUE_HEADS)

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)")
# A trainer's state, other saves of the same adapter, and the base's own files.
_NOT_TRAINED_WEIGHTS = re.compile(
    r"((pytorch_)?optim|scheduler|scaler|rng_state|training_args|sampler|dl_state|recipe_state).*"
    r"|(meta|adapter_(model|[0-9]+)|pytorch_model_fsdp(_[0-9]+)?|hf_model_[0-9]+_[0-9]+)\.\w+"
    r"|(diffusion_|ft-)?(pytorch_)?model(\.\w+)?(-[0-9]+-of-[0-9]+)?\.\w+"
)
# torchtune saves its adapter beside weights that have this adapter merged already.
_OF_TORCHTUNE = re.compile(r"adapter_(model|[0-9]+)\.pt")


def adapter_file(folder: Folder) -> str | None:
    """The file that PEFT would load from this folder."""
    found = (name for name in ADAPTER_FILES if name in folder.names and CONFIG in folder.names)
    return next(found, None)


def is_merged_already(folder: Folder) -> bool:
    """Whether the whole model in this folder includes the adapter that lies beside it."""
    return bool(folder.matches(_OF_TORCHTUNE))


def refuse_unknown_weights(folder: Folder) -> None:
    unknown = [
        match[0]
        for match in folder.matches(_WEIGHTS)
        if match[0] not in SIDE_WEIGHTS and not _NOT_TRAINED_WEIGHTS.fullmatch(match[0])
    ]
    if unknown:
        raise SourceError(
            f"{some(unknown)} beside the adapter in {folder.url} may hold weights that were "
            "trained with the adapter, and the export would lack them.",
            f"If such a file has the model's trained tensors by name, call it {TRAINED_BESIDE[0]} "
            f"(for torch.save) or {TRAINED_BESIDE[2]}, and it is merged. If it is no part of the "
            "model, move it out of the folder.",
        )
