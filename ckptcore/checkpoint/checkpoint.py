"""What a format's reader returns."""

from dataclasses import dataclass, field

from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.checkpoint.state import State
from ckptcore.report import Message, Report
from ckptcore.storage.base import Entry


@dataclass(kw_only=True)
class Checkpoint(State):
    """A checkpoint as it is stored. No weight has been read yet.

    Attributes:
        file: The checkpoint's URL, if the checkpoint is one file and not the whole folder.
        ranks: The rank that wrote each file, where that is known.
        buffers: The model's tensors that are known to be no parameters.
        settings: What the checkpoint says about the run, beside its tensors.
        side_folders: More folders in which its trainer keeps a config or tokenizer.
        unread: Files and folders beside the checkpoint that may hold other weights.
        is_pretrained: Whether the files have the names that `from_pretrained` looks for.
        subfolders: For a step folder of several checkpoints, the subfolder of each top-level key.
        step_files: The trainer's small files in such a folder, without which it cannot resume.
        details: Numbers for `inspect` to show, such as the iteration.
        is_diff: Whether the tensors are differences from a base.
        replaces: Whether the tensors replace the base's, when given as `--diff`.
        shapes_inferred: Whether shapes come from the pieces, so that a lost last rank only makes
            the tensors smaller.
        state_warnings: Warnings that apply only if the whole training state is exported.
    """

    format: str
    file: str | None = None
    ranks: dict[str, int] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    settings: TrainerSettings = field(default_factory=TrainerSettings)
    side_folders: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    is_pretrained: bool = False
    subfolders: dict[str, str] = field(default_factory=dict)
    step_files: dict[str, Entry] = field(default_factory=dict)
    details: dict[str, int] = field(default_factory=dict)
    is_diff: bool = False
    replaces: bool = False
    shapes_inferred: bool = False
    report: Report = field(default_factory=Report)
    state_warnings: list[Message] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return max(self.ranks.values(), default=0) + 1
