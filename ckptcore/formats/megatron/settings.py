"""Where each trainer keeps a Megatron run's settings, and its config and tokenizer."""

from typing import Any

from ckptcore.containers.documents import read_json, read_yaml
from ckptcore.containers.pickle.records import Record
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder

# Per file, by its path from the weights: the key that the settings are under.
_FILES = {
    "run_config.yaml": "model",  # Megatron-Bridge
    "../context/model.yaml": "config",  # NeMo 2
    "../transformer_config.json": "",  # verl
}
_SIDE_FOLDERS = ("tokenizer", "hf", "..", "../huggingface", "../context/nemo_tokenizer")
_PARALLEL = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pipeline_model_parallel_size": "vpp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
}


def of_args(common: dict[str, Any]) -> dict[str, Any]:
    args = common.get("args")
    return dict(args.fields if isinstance(args, Record) else args if isinstance(args, dict) else {})


def found(common: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """The checkpoint's own `args`, or else a file's. Empty if there are none."""
    if fields := of_args(common):
        return fields
    for path, key in _FILES.items():
        url = _at(folder, path)
        if folder.inputs.allows(url) and (entry := folder.inputs.stat(url)):
            read = read_json if path.endswith(".json") else read_yaml
            document = read(folder.inputs.use(entry))
            if isinstance(inside := document.get(key) if key else document, dict):
                return inside
    return {}


def side_folders(folder: Folder) -> list[str]:
    """Those above it only count if the weights lie in a folder that a trainer has named."""
    name = urls.name(folder.url)
    is_inner = name in ("release", "weights", "dist_ckpt") or name.startswith("iter_")
    return [_at(folder, path) for path in _SIDE_FOLDERS if is_inner or not path.startswith("..")]


def _at(folder: Folder, path: str) -> str:
    start = urls.parent(folder.url) if path.startswith("..") else folder.url
    rest = path.removeprefix("..").lstrip("/")
    return urls.join(start, rest) if rest else start


def details(common: dict[str, Any], fields: dict[str, Any]) -> dict[str, int]:
    stated = {"iteration": common.get("iteration")} | {
        short: fields.get(name) for name, short in _PARALLEL.items()
    }
    return {key: int(str(value)) for key, value in stated.items() if str(value).isdecimal()}
