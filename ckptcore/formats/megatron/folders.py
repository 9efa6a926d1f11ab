"""Where each trainer keeps a Megatron run's ranks, settings, config and tokenizer."""

import re
from typing import Any

from ckptcore.containers.documents import read_json, read_yaml
from ckptcore.containers.pickle.records import Record
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs

RUN_CONFIG = "run_config.yaml"
RANK_FOLDER = re.compile(r"mp_rank_[0-9]{2,3}(_[0-9]{3}){0,2}")  # of a legacy checkpoint
VERL_COPY = ("huggingface", "adapter")  # its PEFT export, beside dist_ckpt/

# For each settings file, by its path from the weights: the key that the settings are under.
_FILES = {
    RUN_CONFIG: "model",  # Megatron-Bridge
    "../context/model.yaml": "config",  # NeMo 2
    "../transformer_config.json": "",  # verl up to 0.7, with the weights in dist_ckpt/
}
# verl 0.9 has the weights in one of two forms, and the optimizer beside them.
_VERL_WEIGHTS, _VERL_OPTIMIZER = ("/model/dist_ckpt", "/model/huggingface"), "/optimizer/dist_ckpt"
_VERL_FILE = "../../transformer_config.json"
_SIDE_FOLDERS = ("tokenizer", "hf", "..", "../huggingface", "../context/nemo_tokenizer")


def rank_folders(folder: Folder) -> list[str]:
    entries = folder.entries.items()
    return sorted(
        name for name, entry in entries if entry.is_folder and RANK_FOLDER.fullmatch(name)
    )


def stored_args(common: dict[str, Any]) -> dict[str, Any]:
    """The `args` in a checkpoint's common state. Empty if the trainer stores none."""
    args = common.get("args")
    fields = args.fields if isinstance(args, Record) else args if isinstance(args, dict) else {}
    return {str(name): value for name, value in fields.items()}


def find_settings(common: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """The run's settings: the checkpoint's `args`, and a settings file's where those lack sizes."""
    args = stored_args(common)
    return args if args.get("num_layers") else args | _read_settings_file(folder)


def _read_settings_file(folder: Folder) -> dict[str, Any]:
    is_of_verl = folder.url.endswith((*_VERL_WEIGHTS, _VERL_OPTIMIZER))
    for path, key in (_FILES | ({_VERL_FILE: ""} if is_of_verl else {})).items():
        url = _resolve(folder, path)
        if entry := folder.inputs.find(url):
            read = read_json if path.endswith(".json") else read_yaml
            document = read(folder.inputs.use(entry))
            if isinstance(inside := document.get(key) if key else document, dict):
                return _flatten(inside)
    return {}


def _flatten(model: dict[Any, Any]) -> dict[str, Any]:
    """Bridge 0.8 keeps the layers' settings under `transformer`, and the model's around them."""
    if not isinstance(layers := model.get("transformer"), dict):
        return {str(name): value for name, value in model.items()}
    outer = {name: value for name, value in model.items() if name != "transformer"}
    # Both levels can have rotary settings. Only latent attention reads those of the layers.
    is_latent = str(layers.get("multi_latent_attention")).lower() == "true"
    loser, winner = (outer, layers) if is_latent else (layers, outer)
    merged = winner | loser | {name: value for name, value in winner.items() if value is not None}
    return {str(name): value for name, value in merged.items()}


def side_folders(folder: Folder) -> list[str]:
    """The folders that may hold the run's config and tokenizer.

    Folders above the weights count only if a trainer has named the weights' folder.
    """
    name = urls.name(folder.url)
    is_inner = name in ("release", "weights", "dist_ckpt") or name.startswith("iter_")
    paths = (path for path in _SIDE_FOLDERS if is_inner or not path.startswith(".."))
    return [_resolve(folder, path) for path in paths]


def find_verls_optimizer(weights_url: str, inputs: Inputs) -> str | None:
    url = urls.parent(urls.parent(weights_url)) + _VERL_OPTIMIZER
    return url if weights_url.endswith(_VERL_WEIGHTS) and inputs.find(url) else None


def holds_random_state(folder: Folder) -> bool:
    """Whether this is verl's `extra/`, whose checkpoint holds random states and no weights."""
    return urls.name(folder.url) == "extra" and "dist_ckpt" in folder.entries


def is_verls_copy(folder: Folder) -> bool:
    """Whether this is the PEFT export that verl writes beside the same adapter's checkpoint."""
    if not folder.url.endswith("/".join(("", "model", *VERL_COPY))):
        return False
    url = urls.join(urls.parent(urls.parent(folder.url)), "dist_ckpt", ".metadata")
    return bool(folder.inputs.allows(url) and folder.inputs.stat(url))


def _resolve(folder: Folder, path: str) -> str:
    url = folder.url
    for part in path.split("/"):
        url = urls.parent(url) if part == ".." else urls.join(url, part)
    return url
