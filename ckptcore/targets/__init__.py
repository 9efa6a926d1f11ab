"""Target formats. Each is a function that lays out the files of a checkpoint."""

from collections.abc import Callable

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.layout import FileLayout
from ckptcore.job.options import Options
from ckptcore.storage.folder import Inputs
from ckptcore.targets import colossal, dcp, hf, meta

TARGETS: dict[str, Callable[[Checkpoint, Options, Inputs], list[FileLayout]]] = {
    "hf": hf.lay_out,
    "dcp": dcp.lay_out,
    "meta": meta.lay_out,
    "colossal": colossal.lay_out,
}
