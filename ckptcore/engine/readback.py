"""Reads one stored file back and compares the file with its record in the manifest."""

from collections.abc import Iterator

from ckptcore.containers.layout import TensorBytes
from ckptcore.containers.manifest import FileRecord, region_of
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import Look, stream
from ckptcore.errors import IncompleteError, VerificationError, some
from ckptcore.storage import store
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.stored import Stored


def read_back(url: str, record: FileRecord, pool: WorkerPool, look: Look | None = None) -> None:
    """Check every byte of a file. `look` is called with the elements of every tensor."""
    entry = store(url).stat(url)
    if entry is None or entry.size != record["size"]:
        state = "is missing" if entry is None else f"has {entry.size} bytes, not {record['size']}"
        raise VerificationError(f"{url} {state}.")
    try:
        found = stream(_tensors(url, record), pool, look=look).record
    except IncompleteError as error:
        raise VerificationError(f"{url} shrank while it was being verified.") from error
    pairs = zip(record["tensors"], found["tensors"], strict=True)
    if changed := [was["name"] for was, now in pairs if was["hash"] != now["hash"]]:
        raise VerificationError(f"{url} is corrupt: the bytes of {some(changed)} have changed.")
    if found["crc32"] != record["crc32"]:
        raise VerificationError(f"{url} has changed since it was written, outside its tensors.")


def matches_record(url: str, record: FileRecord, pool: WorkerPool) -> bool:
    """Whether the file exists and has exactly the recorded bytes."""
    try:
        read_back(url, record, pool)
    except (VerificationError, FileNotFoundError):
        return False
    return True


def _tensors(url: str, record: FileRecord) -> Iterator[TensorBytes]:
    """Describe the file as sections: its tensors, and the bytes between the tensors."""
    position = 0
    for piece in record["tensors"]:
        if piece["offset"] > position:
            yield TensorBytes.copy(url, Blob(url, position, piece["offset"] - position))
        region = region_of(piece)
        node = Stored.dense(BY_NAME[piece["dtype"]], region.shape, Blob(url, piece["offset"], 0))
        yield TensorBytes(piece["name"], node, region)
        position = piece["offset"] + node.nbytes
    yield TensorBytes.copy(url, Blob(url, position, record["size"] - position))
