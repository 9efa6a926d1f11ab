"""The reference file: what a trainer's live model gave for a fixed input, when it was saved.

It is a safetensors file under a name that no loader takes for weights.
"""

from typing import Literal, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError

from ckptcore.errors import SourceError
from ckptcore.storage import read_bytes
from ckptcore.tensors.scratch import Array
from ckptcore.util.sizes import MiB

_LARGEST = 16 * MiB
PICKS = 512  # of the logits at each position


class Checksum(NamedTuple):
    """Identifies a matrix whatever its name, its layout and the order of its rows.

    Each sum is of the elements' bit patterns, after rounding to that type. So a trainer's 16-bit
    weight shares one of the sums with its fp32 master, and one optimizer step changes both.
    """

    elements: int
    bf16_sum: int
    fp16_sum: int


class Recording(BaseModel, defer_build=True):
    """How a reference was recorded.

    Attributes:
        bits: The coarsest numbers in the trainer's forward pass. 8 stands for any quantization.
        attention: The trainer's attention implementation, if it has said which.
        width: The number of logits at a position. None if the trainer may have padded them.
        checksums: Of some trained matrices. A plain function has none.
        saved_at: When the newest file of the checkpoint was written, if any was there yet.
    """

    format_version: Literal[1] = 1
    bits: Literal[8, 16, 32]
    attention: str | None
    width: int | None
    checksums: list[Checksum]
    saved_at: float | None = None


class Reference(NamedTuple):
    """`outputs` has, for each position of `input_ids`, the logits at `indices`."""

    input_ids: Array
    indices: Array
    outputs: Array
    recording: Recording

    def dump(self) -> bytes:
        recording = np.frombuffer(self.recording.model_dump_json().encode(), np.uint8)
        return safetensors.numpy.save(self._asdict() | {"recording": recording})


def choose_indices(width: int) -> Array:
    """Spread the picks evenly over the vocabulary."""
    return np.unique(np.linspace(0, width - 1, PICKS).round().astype(np.int64))


def read_reference(url: str) -> Reference:
    try:
        arrays = safetensors.numpy.load(read_bytes(url, _LARGEST) or b"")
        recording = Recording.model_validate_json(arrays["recording"].tobytes())
        ids, indices, outputs = (arrays[name] for name in ("input_ids", "indices", "outputs"))
        if ids.ndim != 2 or not ids.size or outputs.shape[-1:] != indices.shape:
            raise ValueError("its shapes do not fit")
    except (KeyError, ValueError, ValidationError, safetensors.SafetensorError) as error:
        raise SourceError(
            f"{url} is damaged, or a newer ckptflow has recorded it.",
            "Restore it from another copy, or pass --no-reference.",
        ) from error
    return Reference(ids, indices, outputs, recording)
