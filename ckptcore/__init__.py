"""Reads, reshards and verifies checkpoints, in constant memory and without Prefect.

`__all__` is the public interface. Each name is imported on first use, since torch and numpy
would otherwise delay `ckptflow --help`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptcore.api.convert import convert
    from ckptcore.api.load_into import load_into
    from ckptcore.api.open_checkpoint import open_checkpoint
    from ckptcore.errors import (
        CkptError,
        OptionError,
        SourceError,
        StorageError,
        VerificationError,
    )
    from ckptcore.job.options import Job
    from ckptcore.job.sharding import ChunkSpec, FlatSpec, GridSpec, ReplicateSpec, Sharding

__all__ = [
    "ChunkSpec",
    "CkptError",
    "FlatSpec",
    "GridSpec",
    "Job",
    "OptionError",
    "ReplicateSpec",
    "Sharding",
    "SourceError",
    "StorageError",
    "VerificationError",
    "convert",
    "load_into",
    "open_checkpoint",
]

_MODULES = {
    "Job": "job.options",
    "convert": "api.convert",
    "load_into": "api.load_into",
    "open_checkpoint": "api.open_checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ckptcore' has no attribute {name!r}")
    module = _MODULES.get(name, "errors" if name.endswith("Error") else "job.sharding")
    return getattr(import_module(f"ckptcore.{module}"), name)
