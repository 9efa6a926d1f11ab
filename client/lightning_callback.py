"""The callback for Lightning's `Trainer`."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptcore.formats.reference_file import SUFFIX
from ckptflow.client.announcer import PATIENCE_SECONDS, Announcer
from ckptflow.client.recorder import Recorder

if TYPE_CHECKING or find_spec("lightning"):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class LightningExportCallback(Callback):  # type: ignore[misc]
    """Announces each checkpoint that the trainer saves to `ckptflow serve`, from one rank.

    That includes a final `trainer.save_checkpoint(...)` after `fit`. A server that is down costs a
    warning, and never stops the training.

    Args:
        options: Job options to send with each event.
        timeout: For how many seconds each event is tried, in the background.
        reference: Whether to record the output of the transformers model in the module, if it has
            exactly one, beside each save.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        timeout: float = PATIENCE_SECONDS,
        reference: bool = True,
    ) -> None:
        self._announcer, self._recorder = Announcer(options, timeout), Recorder(reference)
        self._announced_step: int | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Wrap `save_checkpoint`, since no hook runs after a save or is told the path."""
        save = trainer.save_checkpoint
        if getattr(save, "func", None) != self._save_and_announce:  # `setup` runs for each stage
            trainer.save_checkpoint = partial(self._save_and_announce, trainer, save)

    def _save_and_announce(
        self, trainer: Any, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        save(filepath, *args, **kwargs)
        with trainer.precision_plugin.forward_context():
            reference = self._recorder.run(_find_model(trainer.lightning_module))
        if not trainer.is_global_zero:
            return
        _remove_orphans(Path(filepath).parent)
        self._recorder.write(reference, filepath)
        # `save_last` writes the step that was just announced once more, as last.ckpt.
        is_copy = os.path.basename(filepath).startswith("last")
        if not (is_copy and self._announced_step == trainer.global_step):
            self._announced_step = trainer.global_step
            self._announcer.announce_in_background(filepath)


def _find_model(module: Any) -> Any:
    """Return the one model of transformers, or of PEFT, that the module holds."""
    found = [each for each in module.children() if hasattr(each, "save_pretrained")]
    return found[0] if len(found) == 1 else None


def _remove_orphans(folder: Path) -> None:
    """Remove the references of the checkpoint files that Lightning has rotated away."""
    for reference in folder.glob(f"*.ckpt{SUFFIX}"):
        if not reference.with_suffix("").exists():
            with suppress(OSError):
                reference.unlink()
