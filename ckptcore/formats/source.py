"""What every source format tells the code that finds, reads and replaces checkpoints."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.storage.folder import Folder

NOTHING = re.compile(r"(?!)")


@dataclass(frozen=True)
class Source:
    """A format that can be read. Patterns match whole file or folder names.

    Attributes:
        detect: Whether a folder's files are this format's, even if some are missing.
        describe: Reads the metadata, and no weights.
        weight_files: Files that a loader could take for the model's, if they lay in an export.
        inner_folders: Folders that its trainer makes inside what users call the checkpoint.
        latest: The checkpoint that a run's "latest" file names, if the folder has one.
        holds_no_model: Whether its trainer keeps only training state in this folder.
        usual_files: For a format whose files can have any name, the names that show a model.
        is_model_file: Whether a file that was not read may hold a model all by itself.
        find_settings: Finds this trainer's settings file in the given folders. It is asked when
            a checkpoint of another format holds a model under a trainer's names.
        separate_files: For a format that can keep several checkpoints in one folder, the first
            file of each. The list is empty if the folder as a whole is one checkpoint.
    """

    name: str
    detect: Callable[[Folder], bool]
    describe: Callable[[Folder], Checkpoint]
    weight_files: re.Pattern[str] = NOTHING
    inner_folders: re.Pattern[str] = NOTHING
    latest: Callable[[Folder], Folder | None] | None = None
    holds_no_model: Callable[[Folder], bool] = lambda folder: False
    usual_files: re.Pattern[str] | None = None
    is_model_file: Callable[[str], bool] = lambda name: False
    find_settings: Callable[[Sequence[Folder]], TrainerSettings | None] = lambda folders: None
    separate_files: Callable[[Folder], list[str]] | None = None

    @property
    def is_loose(self) -> bool:
        """Whether files of this format may be mere training state beside another checkpoint."""
        return self.separate_files is not None


def has_file(pattern: re.Pattern[str]) -> Callable[[Folder], bool]:
    """A `detect` function for a format that one kind of file name gives away."""
    return lambda folder: any(map(pattern.fullmatch, folder.given))
