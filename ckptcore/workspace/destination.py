"""Decides whether a destination may be written, and whether its contents may be replaced."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from xxhash import xxh3_64_hexdigest

from ckptcore.containers import manifest
from ckptcore.errors import (
    OptionError,
    SourceError,
    StorageError,
    TakenError,
    redact,
    some,
)
from ckptcore.formats import detection
from ckptcore.formats.assets import is_asset
from ckptcore.job.options import Job, checkpoints_read
from ckptcore.report import Message
from ckptcore.storage import read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.workspace.disk_staging import DiskStaging
from ckptcore.workspace.staging import Staging
from ckptcore.workspace.store_staging import StoreStaging

_ELSEWHERE = "Choose another destination."
_MOVE_AWAY = "Move them away, or choose another destination."
# Files that tools leave beside a model. They hold no work of a person, so they may be replaced.
_LITTER = re.compile(r"(.*/)?\.DS_Store|\.gitattributes|\.cache/huggingface(/.*)?|checklist\.chk")


def staging_of(dest: str) -> Staging:
    if urls.protocol(dest) == "hf":
        store(dest)  # raises a helpful error if huggingface_hub is missing
        from ckptcore.workspace.hub_staging import HubStaging

        return HubStaging(dest)
    return DiskStaging(dest) if urls.is_local(dest) else StoreStaging(dest)


def export_at(dest: str) -> manifest.Manifest | None:
    found = manifest.read_if_whole(dest)
    return found and manifest.without_card(found)


def users_card(dest: str) -> bytes | None:
    """The destination's card, unless that is still as ckptflow wrote it."""
    card, export = read_bytes(urls.join(dest, manifest.CARD)), export_at(dest)
    is_ours = card is not None and export and export.get("card") == xxh3_64_hexdigest(card)
    return None if is_ours else card


def check_free(job: Job, weight_files: Iterable[str] = ()) -> dict[str, Entry]:
    """Return the files that the job will replace. Raise unless they are exactly one model's."""
    dest = job.dest
    staging = staging_of(dest)
    if not (contents := staging.contents()):
        return {}
    for url in (*checkpoints_read(job), *weight_files):
        if urls.contains(dest, url):
            raise StorageError(f"{dest} contains the source {url}.", _ELSEWHERE)
    export = export_at(dest)
    if not job.overwrite:
        held = "another export" if export else f"files: {some(contents)}"
        raise TakenError(
            f"{dest} already holds {held}.",
            "Choose another destination, or pass --overwrite.",
        )
    if staging.keeps_other_files:
        return contents
    own = {manifest.NAME, *export["files"]} if export else _checkpoint_files(dest, contents)
    if manifest.CARD in contents and (job.has_card or users_card(dest) is None):
        own.add(manifest.CARD)
    if others := [name for name in contents if name not in own and not _LITTER.fullmatch(name)]:
        what = "its export" if export else "a checkpoint"
        raise StorageError(
            f"Beside {what}, {dest} holds {some(others, 20)}, which --overwrite would delete.",
            _MOVE_AWAY,
        )
    return contents


def _checkpoint_files(dest: str, contents: Iterable[str]) -> set[str]:
    """List the files that a loader reads in `dest`. Raise unless `dest` is one checkpoint."""
    folder, cause = Folder(dest, Inputs()), ""
    try:
        if source := detection.detect(folder):
            detection.describe(source, folder)
            read = {url.removeprefix(f"{dest}/") for url in folder.inputs.used}
            # A project's folder may well have a tensor file among its results.
            if not source.usual_files or all(map(source.usual_files.fullmatch, read)):
                return read | set(filter(is_asset, contents))
    except (SourceError, OptionError) as error:
        # The folder may also have an interrupted run's files, which are not among `contents`.
        cause = f" {error.cause}" if any(map(detection.is_weight_file, contents)) else ""
    raise StorageError(
        f"{dest} is no checkpoint, or more than one, so --overwrite will not replace it. It has: "
        f"{some(contents, 20)}.{cause}",
        _MOVE_AWAY,
    )


def warnings(job: Job, old: Collection[str], new: Collection[str]) -> Iterator[Message]:
    """`old` names the files that the export replaces, and `new` names its own files."""
    dest = job.dest
    yield from staging_of(dest).warnings(old, new)
    if old and job.has_card and users_card(dest) is not None:
        yield Message(
            f"{manifest.CARD} stays as you wrote or edited it, so it describes the replaced model.",
            "Bring it up to date, or remove it first to get a new card.",
        )
    if urls.real(dest) == urls.real(os.curdir):
        yield Message(
            f"The export replaces the working folder {redact(dest)}.", "`cd` into it again."
        )
    if dest.endswith((".safetensors", ".pt", ".pth", ".bin")):
        yield Message(f"{urls.name(dest)} is named like a file, but an export is always a folder.")
