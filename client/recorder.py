"""Records references for a callback. A model that cannot be recorded costs only a warning."""

import logging
import os
from typing import Any

import torch

from ckptcore.errors import redact
from ckptcore.evaluation.reference import Reference
from ckptflow.client.reference import find_obstacle, run_live_model, write_reference

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on

    def run(self, model: Any) -> Reference | None:
        """Run the model, which every rank must do at the same time."""
        if not self._is_on or model is None or find_obstacle(model):
            return None
        try:
            return run_live_model(model)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and torch.distributed.is_initialized():
                raise  # it may have hit this rank alone, and the others would wait for ever
            log.warning(f"No reference is recorded, because the model could not be run: {error!r}")
            return None

    def write(self, reference: Reference | None, checkpoint: str | os.PathLike[str]) -> None:
        try:
            if reference:
                write_reference(reference, checkpoint)
        except Exception as error:
            log.warning(redact(f"The reference of {checkpoint} was not written. {error}"))
