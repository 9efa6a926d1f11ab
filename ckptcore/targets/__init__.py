"""Target formats. Each is a function that lays out the files of a checkpoint."""

from collections.abc import Callable

from ckptcore.checkpoint import Checkpoint
from ckptcore.config import Options
from ckptcore.layout import FileLayout
from ckptcore.storage.folder import Inputs
from ckptcore.targets import colossal, dcp, hf, meta

TARGETS: dict[str, Callable[[Checkpoint, Options, Inputs], list[FileLayout]]] = {
    "hf": hf.lay_out,
    "dcp": dcp.lay_out,
    "meta": meta.lay_out,
    "colossal": colossal.lay_out,
}
