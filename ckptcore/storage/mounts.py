"""What is mounted where: the kind of a file system, and buckets that look like folders."""

import os
import re
from contextlib import suppress
from functools import lru_cache

from ckptcore.storage import urls

TABLE = "/proc/self/mounts"
_ESCAPE = re.compile(rb"\\([0-7]{3})")


def url_of(path: str) -> str:
    """The URL of a path on a mounted bucket, with placeholders where the mount table is silent."""
    device, point, kind = _mount_of(path)
    inside = os.path.relpath(path, point)
    if kind == "fuse.gcsfuse":
        return f"gs://{inside}" if device == "gcsfuse" else f"gs://{device}/{inside}"
    if device == "mountpoint-s3":  # the mount table does not name its bucket
        return f"s3://BUCKET/{inside}"
    return "s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH"


@lru_cache(16)  # every file of an export asks about the same folder
def kind_of(folder: str) -> str:
    """The kind of the file system, such as `ext4`. It is empty if the system does not say."""
    return _mount_of(os.path.realpath(folder))[2]


def _mount_of(path: str) -> tuple[str, ...]:
    """Of several mounts on one folder, the last one hides the others."""
    mounts = [mount for mount in reversed(_mounts()) if urls.contains(mount[1], path)]
    return max(mounts, key=lambda mount: len(mount[1]), default=("", "/", ""))


def _mounts() -> list[tuple[str, ...]]:
    """List the device, the folder and the kind of each mount."""
    with suppress(FileNotFoundError), open(TABLE, "rb") as table:
        return [tuple(map(_unescape, line.split()[:3])) for line in table]
    return []


def _unescape(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))
