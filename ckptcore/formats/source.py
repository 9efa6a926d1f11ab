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
        usual_files: For a format whose files can have any name, the names that show a model.
        is_model_file: Whether a file that was not read may hold a model all by itself.
        find_settings: Finds this trainer's settings file in the folders around a checkpoint of
            another format, which holds a model under a trainer's names.
        separate_files: For a format that keeps several checkpoints in a folder, their files;
            or nothing, if the folder as a whole is one. Such files also lie beside other
            formats' checkpoints, as the trainer's own state.
    """

    name: str
    detect: Callable[[Folder], bool]
    describe: Callable[[Folder], Checkpoint]
    weight_files: re.Pattern[str] = NOTHING
    inner_folders: re.Pattern[str] = NOTHING
    latest: Callable[[Folder], Folder | None] | None = None
    usual_files: re.Pattern[str] | None = None
    is_model_file: Callable[[str], bool] = lambda name: False
    find_settings: Callable[[Sequence[Folder]], TrainerSettings | None] = lambda folders: None
    separate_files: Callable[[Folder], list[str]] | None = None

    @property
    def is_loose(self) -> bool:
        """Whether its files may be no more than another checkpoint's side files."""
        return self.separate_files is not None


def has_file(pattern: re.Pattern[str]) -> Callable[[Folder], bool]:
    """The detection of a format that is known by one kind of file name."""
    return lambda folder: any(map(pattern.fullmatch, folder.given))
