"""Files and folders, on a local disk or behind an fsspec URL."""

from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec

from ckptcore.errors import OptionError, SourceError
from ckptcore.storage.base import Store
from ckptcore.storage.local import LocalStore
from ckptcore.storage.urls import origin, protocol
from ckptcore.util.sizes import MiB, format_size


def store(url: str) -> Store:
    """Return the store that serves a URL. The URL must come from `urls.normalize`."""
    return _store(origin(url))


@lru_cache(256)
def _store(origin: str) -> Store:
    # The stores are imported late, because fsspec alone takes a tenth of a local run's start.
    match protocol(origin):
        case "":
            return LocalStore()
        case "s3" | "s3a":
            if find_spec("botocore") is None:
                raise OptionError(
                    "s3:// URLs need botocore.", "Install ckptflow with its `s3` extra."
                )
            from ckptcore.storage.s3 import S3Store

            return S3Store()
        case "gs" | "gcs":
            from ckptcore.storage.gcs import GcsStore

            return GcsStore(origin, extra="gcs")
        case "az" | "abfs" | "abfss":
            from ckptcore.storage.azure import AzureStore

            return AzureStore(origin, extra="azure")
        case "hf":
            if find_spec("huggingface_hub") is None:
                raise OptionError(
                    "hf:// URLs need huggingface_hub.", "Install ckptflow with its `hf` extra."
                )
            from ckptcore.storage.hub import HubStore

            return HubStore(origin)
        case _:
            from ckptcore.storage.generic import FsspecStore

            return FsspecStore(origin)


def pin(url: str) -> str:
    """Return a URL whose content cannot change any more, if its store has revisions."""
    return store(url).pin(url)


def read_bytes(url: str, limit: int | None = None) -> bytes | None:
    """Read a whole file. Return None if the file does not exist."""
    entry = store(url).stat(url)
    if entry is None or entry.is_folder:
        return None
    if limit is not None and entry.size > limit:
        raise SourceError(
            f"{url} is {format_size(entry.size)}, past the limit of {format_size(limit)}."
        )
    return store(url).open(url).read(0, entry.size)


def read_lines(url: str) -> Iterator[bytes]:
    """Yield the lines of a file that ends in a newline, without holding the whole file."""
    entry = store(url).stat(url)
    if entry is None:
        raise FileNotFoundError(f"{url} has vanished")
    file, rest = store(url).open(url), b""
    for offset in range(0, entry.size, MiB):
        *lines, rest = (rest + file.read(offset, min(MiB, entry.size - offset))).split(b"\n")
        yield from lines
