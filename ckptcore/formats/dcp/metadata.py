"""Reads DCP's `.metadata` file. Most of it describes the optimizer, which can be skipped."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ckptcore.containers.pickle import unpickle
from ckptcore.errors import Unsupported
from ckptcore.storage import store
from ckptcore.storage.base import Entry
from ckptcore.tensors.boxes import as_shape
from ckptcore.util.sizes import GiB, format_size

ZSTD = "stream.zstd/1"  # the one transform of an item that torch ships
MAX_SIZE = 32 * GiB  # a million chunks take about 0.17 GB

_COMPACT = {
    "ChunkStorageMetadata": ("offsets", "sizes"),
    "MetadataIndex": ("fqn", "offset"),
    "_StorageInfo": ("relative_path", "offset", "length", "transform_descriptors"),
}
_OPTIMIZER = re.compile(r"(\w+\.){0,2}(opt|optim\w*|\w+_optimizer)\.(\w+\.)?(state|distributed)\.")
# Megatron's attributes, which follow torch's own and repeat every rank's plan.
_LAST_FIELDS = (b"\x8c\x0amcore_data\x94", b"\x8c\x0fall_local_plans\x94")


@lru_cache(2**16)
def is_optimizer_slot(name: Any) -> bool:
    """Whether the name looks like an optimizer's moment. A wrong guess only costs time."""
    return isinstance(name, str) and bool(_OPTIMIZER.match(name)) and not name.endswith(".step")


def is_step_counter(name: str) -> bool:
    """Whether the name is that of the step count which an optimizer keeps for one parameter."""
    return name.endswith(".step") and ".state." in name


def load(entry: Entry, is_unwanted: Callable[[Any], bool] | None) -> dict[str, Any]:
    """The metadata's fields, without the chunks of unwanted names. Call it inside `parsing`."""
    if entry.size > MAX_SIZE:
        raise Unsupported(
            f"it is {format_size(entry.size)}, past the limit of {format_size(MAX_SIZE)}"
        )
    file = store(entry.url).open(entry.url)
    if not entry.size or file.read(entry.size - 1, 1) != b".":
        raise ValueError("the pickle is cut short")
    data = _without_last_fields(file.read(0, entry.size))
    makers = {("torch", "Size"): as_shape}
    return dict(unpickle.loads(data, makers, compact=_COMPACT, is_unwanted=is_unwanted).fields)


def _without_last_fields(data: bytes) -> bytes:
    places = data.find(b"\x8c\x0cstorage_data\x94")
    found = [at for key in _LAST_FIELDS if places >= 0 and (at := data.find(key, places)) >= 0]
    # The three opcodes at the end close the dict and the object, and stop the pickle.
    return b"".join((memoryview(data)[: min(found)], b"ub.")) if found else data
