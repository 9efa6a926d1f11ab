"""What all steps of one job share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError
from ckptcore.formats import detection
from ckptcore.job.options import Options
from ckptcore.report import Report
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs


@dataclass
class Context:
    """A job's options, its open checkpoints, and its report.

    Attributes:
        inputs: Records every file that the job reads.
        read: Reads the checkpoint at a URL. `--verify source` puts torch's own loaders here.
        is_export: False for `diff` and `load_into`, which publish no config and may do without one.
    """

    options: Options
    inputs: Inputs = field(default_factory=Inputs)
    read: Callable[[str, Inputs], Checkpoint] = detection.open_source
    is_export: bool = True
    report: Report = field(default_factory=Report)
    _opened: dict[str, Checkpoint] = field(default_factory=dict)

    def open(self, url: str) -> Checkpoint:
        """The checkpoint at `url`, which is read only once."""
        if url not in self._opened:
            self._opened[url] = self.read(url, self.inputs)
        return self._opened[url]

    def with_options(self, **options: Any) -> Self:
        """A context with other options, which still reads each checkpoint only once."""
        return replace(self, options=self.options.model_copy(update=options))

    def for_export(self) -> Self:
        return replace(self, is_export=True, report=Report())

    def own_folders(self, url: str) -> list[Folder]:
        """The folders in which the checkpoint at `url` may have side files, nearest first."""
        return detection.folders_around(self.open(url), url, self.inputs)

    @cached_property
    def assets(self) -> list[Folder]:
        """The folder of `--assets`, if there is one."""
        if not (given := self.options.assets):
            return []
        folder = Folder(urls.or_hub(os.fspath(given)), self.inputs)
        if not folder.entries:
            raise OptionError(
                f"--assets {given} is no folder and no model of the Hub, or is empty."
            )
        return [folder]
