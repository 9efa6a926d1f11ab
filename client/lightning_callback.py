"""The callback for Lightning's `Trainer`."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ckptflow.client.announcer import PATIENCE_SECONDS, Announcer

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
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, timeout: float = PATIENCE_SECONDS
    ) -> None:
        self._announcer = Announcer(options, timeout)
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
        # `save_last` writes the step that was just announced once more, as last.ckpt.
        is_copy = os.path.basename(filepath).startswith("last")
        if trainer.is_global_zero and not (is_copy and self._announced_step == trainer.global_step):
            self._announced_step = trainer.global_step
            self._announcer.announce_in_background(filepath)
