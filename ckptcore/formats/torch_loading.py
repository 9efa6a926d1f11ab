"""Helpers for each `torch_reader.py`, which loads a source with torch for `--verify source`.

torch needs its files on a local disk. Pickles are read without running the code that they name.
"""

import collections
import io
import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ckptcore.checkpoint.names import natural_key
from ckptcore.containers.torch_objects import PLAIN_WRAPPERS
from ckptcore.storage import background, store, urls
from ckptcore.storage.base import Entry
from ckptcore.tensors.dtypes import BY_STORAGE
from ckptcore.util.sizes import MiB

_RANGE = 8 * MiB

Fetchers = dict[str, Callable[[], torch.Tensor]]  # by name, each loading its tensor when called


@contextmanager
def local_copy(folder: str, files: Mapping[str, Entry]) -> Iterator[str]:
    """A local path for `folder`. If it is remote, `files` are downloaded to a temporary folder."""
    if urls.is_local(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="ckptflow-") as copy:
        for url, entry in files.items():
            path = os.path.join(copy, url.removeprefix(f"{folder}/"))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.truncate(entry.size)
            background.each(partial(_download, entry, path), range(0, entry.size, _RANGE), 8)
        yield copy


def _download(entry: Entry, path: str, offset: int) -> None:
    data = store(entry.url).open(entry.url).read(offset, min(_RANGE, entry.size - offset))
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


class Inert(dict[Any, Any]):
    """Stands for any class that is not allowed. It keeps its arguments and its attributes."""

    args: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.args = args
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def extend(self, _: Any) -> None:
        pass

    append = extend

    def field(self, name: str, default: Any = None) -> Any:
        halves = self.state if isinstance(self.state, tuple) else (self.state,)
        return next((h[name] for h in halves if isinstance(h, dict) and name in h), default)


def _from_type(make: Any, kind: Any, args: Any, state: Any) -> Any:
    made = make(*args)
    if isinstance(made, Inert):
        made = kind(*args)
        made.state = state
        return made.field(PLAIN_WRAPPERS.get(kind.__name__, ""), made)
    return made


_ALLOWED: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": tuple,
    **dict.fromkeys(("builtins.getattr", "__builtin__.getattr"), lambda *_: Inert),  # inner classes
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": lambda *args: torch._utils._rebuild_tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch.nn.parameter.Parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _from_type,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if allowed := _ALLOWED.get(f"{module}.{name}"):
            # The pickle gets a wrapper, so that it cannot alter the original function.
            return lambda *args: allowed(*args)
        if (module, name) == ("torch.storage", "UntypedStorage"):  # only its dtype is asked for
            return SimpleNamespace(dtype=torch.uint8)
        if module in ("torch", "torch.cuda") and name in BY_STORAGE:
            return SimpleNamespace(dtype=getattr(torch, BY_STORAGE[name].name))
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type(name, (Inert,), {})


def load(file: Path | io.BytesIO) -> Any:
    """`torch.load`, mapped if it can be, so that only the tensor in use takes memory."""
    restricted = SimpleNamespace(
        Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load(), __name__="pickle"
    )
    if isinstance(file, Path) and zipfile.is_zipfile(file):
        return torch.load(str(file), "cpu", restricted, weights_only=False, mmap=True)
    return torch.load(file, "cpu", restricted, weights_only=False, encoding="latin1")


def flat(value: Any, prefix: str = "") -> dict[str, Any]:
    """The tensors and DTensors in a nested value, by dotted name."""
    if isinstance(value, torch.Tensor) or type(value).__name__ in ("DTensor", "ShardedTensor"):
        return {prefix.removesuffix("."): value}
    if not isinstance(value, dict | list | tuple):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: t for key, item in items for n, t in flat(item, f"{prefix}{key}.").items()}


def as_fetchers(tensors: dict[str, torch.Tensor]) -> Fetchers:
    """Fetchers for tensors that are loaded already."""
    return {name: tensor.detach for name, tensor in tensors.items()}


def numbered(folder: Path, glob: str) -> list[Path]:
    """The matching files in the order of the numbers in their names."""
    return sorted(folder.glob(glob), key=lambda path: natural_key(path.name))


def join_blocks(blocks: dict[tuple[int, ...], torch.Tensor]) -> torch.Tensor:
    """Blocks by their offsets, copied into a tensor that reaches as far as they do."""
    first = next(iter(blocks.values()))
    if len(blocks) == 1:
        return first
    size = [max(at[d] + block.shape[d] for at, block in blocks.items()) for d in range(first.ndim)]
    whole = first.new_empty(size)
    for at, block in blocks.items():
        whole[tuple(slice(a, a + n) for a, n in zip(at, block.shape, strict=True))] = block
    return whole
