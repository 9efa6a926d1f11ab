"""What every target format tells the stages. What it tells a job is in `job/formats.py`."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptcore.containers.layout import FileLayout, Role
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.node import Node


@dataclass(frozen=True)
class Target:
    """A format that can be written. The source of the same name reads it back.

    Attributes:
        lay_out: The files that hold an export's tensors and values, without its side files.
        config_role: `MARKER` if it is config.json that makes the folder loadable.
        reads_once: Whether no two of its files need the same rows of the source.
        as_stored: The tensors as the format's reader gives them.
    """

    lay_out: Callable[[Export, Options, Inputs], list[FileLayout]]
    config_role: Role = Role.SIDE
    reads_once: bool = False
    as_stored: Callable[[Export, Options], dict[str, Node]] = lambda export, _: export.tensors
