"""The callback for transformers' `Trainer`, and the trainers that are built on it."""

import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ckptcore.evaluation.reference import Reference
from ckptflow.client.announcer import PATIENCE_SECONDS, Announcer
from ckptflow.client.recorder import Recorder

_POLL_SECONDS = 2
# The file that `save_model` writes as the last of a model's weights.
_WEIGHTS = re.compile(
    r"((adapter_)?model\.safetensors|(adapter|pytorch)_model\.bin)(\.index\.json)?"
)
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")


class ExportCallback(TrainerCallback):  # type: ignore[misc]
    """Announces each checkpoint and the final model to `ckptflow serve`, from one rank.

    The final model is what the script saves after training, into `output_dir` or a folder directly
    in it. A server that is down costs a warning, and never stops the training.

    Args:
        options: Job options to send with each event.
        timeout: For how many seconds each event is tried, in the background.
        reference: Whether to record the model's output beside each save, for `convert` to check.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        timeout: float = PATIENCE_SECONDS,
        reference: bool = True,
    ) -> None:
        self._announcer, self._recorder = Announcer(options, timeout), Recorder(reference)

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        reference = self._recorder.run(model)
        if state.is_world_process_zero:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            self._recorder.write(reference, folder)
            self._announcer.announce_in_background(folder)

    def on_train_end(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        """Begin to watch for the final model, since `Trainer.save_model` calls no callback."""
        reference = self._recorder.run(model)
        if state.is_world_process_zero:
            folder = Path(args.output_dir).absolute()
            self._recorder.write(reference, folder)  # at once, for a script that converts it next
            arguments = (folder, _find_models(folder), reference)
            threading.Thread(target=self._await_final_model, args=arguments, daemon=False).start()

    def _await_final_model(
        self, folder: Path, earlier: set[tuple[Path, int]], reference: Reference | None
    ) -> None:
        """Wait until a new model lies in the folder, or until the script has ended without one."""
        script, has_ended = threading.main_thread(), False
        while not has_ended:
            script.join(_POLL_SECONDS)
            has_ended = not script.is_alive()
            if saved := {model for model, _ in _find_models(folder) - earlier}:
                for model in sorted(saved):
                    self._recorder.write(reference, model)
                    self._announcer.announce(str(model))
                return


def _find_models(folder: Path) -> set[tuple[Path, int]]:
    """Find the models that are no checkpoints: the folder of each, and when it was written."""
    found = set()
    for place in (folder, *_list(folder)):
        if place == folder or not _CHECKPOINT.fullmatch(place.name):
            for file in _list(place):
                with suppress(OSError):
                    if _WEIGHTS.fullmatch(file.name):
                        found.add((place, file.stat().st_mtime_ns))
    return found


def _list(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # it is a file, or is gone
        return []
