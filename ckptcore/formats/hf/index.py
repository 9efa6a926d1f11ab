"""Finds a model's weight files as transformers saves them: one file, or several with an index."""

import re
from collections.abc import Callable, Mapping

from ckptcore.containers.documents import read_json
from ckptcore.errors import (
    IncompleteError,
    OptionError,
    SourceError,
    concerning,
    expect,
    parsing,
    some,
)
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node

Load = Callable[[Entry], Mapping[str, Node]]

_LOADER_FILES = re.compile(
    r"(model|(diffusion_)?pytorch_model|adapter_model|tf_model|flax_model)(\.\w+)?"
    r"(-[0-9]+-of-[0-9]+)?\.(safetensors|bin|h5|msgpack)(\.index(\.\w+)?\.json)?|adapter_config\.json"
    r"|consolidated([-.][-\w]+)?\.(safetensors|pth|pt)(\.index\.json)?"
)
USUAL_FILES = re.compile(r"(diffusion_)?(pytorch_)?model([-.].*)?\.(safetensors|bin|json)")
_NUMBERED = re.compile(r"(.*)-([0-9]{5,6})-of-([0-9]{5,6})((?:_[0-9]+)?\.\w+)")
_UNCOUNTED = re.compile(r"(hf_model)_([0-9]{4,5})()(_[0-9]+\.pt)")  # torchtune's: part, epoch


def has_weights(folder: Folder) -> bool:
    """Whether `from_pretrained` would find a weights file in this folder."""
    return any(not match[0].endswith(".json") for match in folder.matches(USUAL_FILES))


def is_index(name: str, extension: str) -> bool:
    """Whether the file indexes a model. ColossalAI may put a variant before `.json`."""
    return "optim" not in name and bool(re.search(rf"\.{extension}\.index(\.[^.]+)?\.json$", name))


def choose(folder: Folder, candidates: list[str], *usual: str) -> str:
    """The file or index that stands for the model. `usual` are the names of a model in one file."""
    if folder.focus:
        return folder.focus
    single = next((n for n in usual if {n, f"{n}.index.json"} & {*candidates}), usual[0])
    index = f"{single}.index.json"
    if single in candidates and index in candidates:
        if single not in _weight_map(folder.file(index)).values():
            raise OptionError(
                f"{folder.url} has both {single} and {index}, and one is probably left over "
                "from another save.",
                "Give the path of the right one.",
            )
        return index
    choices = (
        [name for name in (index, single) if name in candidates]
        or [name for name in candidates if name.endswith(".json")]
        or one_per_model(candidates)
    )
    if len(choices) > 1:
        raise OptionError(
            f"{folder.url} holds several checkpoints.", f"Give one: {some(choices, 20)}."
        )
    return choices[0]


def one_per_model(names: list[str]) -> list[str]:
    """`names` with only the first of each series of numbered files."""
    return sorted({_model_of(name): name for name in sorted(names, reverse=True)}.values())


def _model_of(name: str) -> tuple[str, ...]:
    match = _NUMBERED.fullmatch(name) or _UNCOUNTED.fullmatch(name)
    return match.group(1, 3, 4) if match else (name,)


def is_sharded(name: str) -> bool:
    return name.endswith(".json") or len(_model_of(name)) > 1


def files_of_model(folder: Folder, chosen: str) -> tuple[list[str], dict[str, str]]:
    """The weight files, and the index's map from tensor to file if there is one."""
    if chosen.endswith(".json"):
        owners = _weight_map(folder.file(chosen))
        for name, file in owners.items():
            with concerning(f"Tensor {name}"):
                folder.file(file)
        return sorted(set(owners.values())), owners
    if match := _NUMBERED.fullmatch(chosen):
        stem, number, count, extension = match.groups()
        numbers = range(1, int(count) + 1)
        return [f"{stem}-{i:0{len(number)}}-of-{count}{extension}" for i in numbers], {}
    if match := _UNCOUNTED.fullmatch(chosen):  # only the config can show that the last is lost
        last = max(int(m[2]) for m in folder.matches(_UNCOUNTED) if m[4] == match[4])
        return [f"{match[1]}_{i:0{len(match[2])}}{match[4]}" for i in range(1, last + 1)], {}
    return [chosen], {}


def read_model(folder: Folder, chosen: str, load: Load) -> dict[str, Node]:
    files, owners = files_of_model(folder, chosen)
    tensors: dict[str, Node] = {}
    for file, held in zip(files, folder.each(load, files), strict=True):
        for name, node in held.items():
            if name in tensors and name not in owners:
                raise SourceError(
                    f"Tensor {name} is in {file} and in another file of {folder.url}."
                )
            if owners.get(name, file) == file:
                tensors[name] = node
    if lost := owners.keys() - tensors.keys():
        name = min(lost)
        raise IncompleteError(
            f"Tensor {name} is not in {folder.file(owners[name]).url}, where {chosen} puts it."
        )
    return tensors


def _weight_map(entry: Entry) -> dict[str, str]:
    with parsing(entry.url):
        return {name: expect(file, str) for name, file in read_json(entry)["weight_map"].items()}


def is_loader_file(name: str) -> bool:
    """Whether some version of `from_pretrained`, or vLLM, takes a file for a folder's model."""
    return bool(_LOADER_FILES.fullmatch(name))
