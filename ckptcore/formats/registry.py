"""Finds the modules and data files of the formats that `job/formats.py` registers."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.optimizer.state import OptimizerState
from ckptcore.formats.source import Source
from ckptcore.formats.target import Target
from ckptcore.job.formats import FORMATS
from ckptcore.models.data import read_toml
from ckptcore.models.model import Model
from ckptcore.models.names.naming import Naming
from ckptcore.storage.folder import Inputs

OptimizerReader = Callable[
    [Checkpoint, Model, Inputs, Callable[[str], Checkpoint]], OptimizerState | None
]

_ROOT = Path(__file__).parent


def files_named(name: str) -> dict[str, Path]:
    """The file of this name in each format's folder that has one, in the registry's order."""
    paths = {folder: _ROOT / folder / name for folder in FORMATS}
    return {folder: path for folder, path in paths.items() if path.exists()}


def module(folder: str, name: str) -> ModuleType:
    return import_module(f"{__package__}.{folder}.{name}")


@cache
def sources() -> dict[str, Source]:
    """The formats that can be read, by the names that reports show, in the order of detection."""
    found = (module(folder, "source").SOURCE for folder in files_named("source.py"))
    return {source.name: source for source in found}


@cache
def namings() -> dict[str, Naming]:
    """The trainers' namings by folder. A folder's `naming-0.4.toml` is named `FOLDER-0.4`."""
    paths = sorted(
        (folder + path.stem.removeprefix("naming"), path)
        for folder in FORMATS
        for path in (_ROOT / folder).glob("naming*.toml")
    )
    return {name: Naming.model_validate(read_toml(path) | {"name": name}) for name, path in paths}


def optimizer_readers() -> list[OptimizerReader]:
    """For the formats whose optimizer is not in one of torch's forms."""
    return [module(folder, "optimizer").read for folder in files_named("optimizer.py")]


def target(name: str) -> Target:
    found: Target = module(name, "target").TARGET
    return found


def torch_reader(source: str) -> ModuleType:
    """The module that reads a source format with torch's own loaders. It imports torch."""
    folders = dict(zip(sources(), files_named("source.py"), strict=True))
    return module(folders[source], "torch_reader")
