"""The verify stage: read each stored file back, then reload the whole export and compare."""

import logging
from collections.abc import Callable
from typing import TypeVar

from ckptcore.containers import manifest
from ckptcore.containers.manifest import FileRecord, Manifest
from ckptcore.containers.safetensors import header_shape
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.readback import read_back
from ckptcore.engine.slabs import Look
from ckptcore.errors import OptionError, SourceError, TakenError, VerificationError, redact, some
from ckptcore.job.options import Job
from ckptcore.report import Message
from ckptcore.stages import finite, repeat
from ckptcore.stages.reload import check_reloaded
from ckptcore.storage import pin, store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.scratch import drop_spare_memory
from ckptcore.util.gc_pause import without_gc
from ckptcore.workspace.hub_uploads import is_uploaded
from ckptcore.workspace.plan_store import Workspace, changed_during_run
from ckptcore.workspace.receipts import (
    is_verified,
    read_findings,
    read_receipt,
)
from ckptcore.workspace.run import pool_for
from ckptcore.workspace.staged_manifest import read_manifest

log = logging.getLogger(__name__)

T = TypeVar("T")


def verify_file(workspace: Workspace, file: str) -> list[str]:
    """Check every byte of a staged weight file. Return its tensors that hold NaN or Inf.

    A file is not read again if writing it has proved its bytes, and nothing has touched it since.
    """
    with pool_for(workspace) as pool:
        url, findings = workspace.url(file), _required(read_findings(workspace.folder, file), file)
        if is_uploaded(workspace, file) or is_verified(store(url).stat(url), findings):
            pool.advance(findings.size)
        else:
            read_back(url, _record(workspace, file), pool)
        if _is_local_safetensors(url):
            _open_with_safetensors(url, _record(workspace, file))
        return findings.not_finite if workspace.check_finite else []


def _record(workspace: Workspace, file: str) -> FileRecord:
    return _required(read_receipt(workspace.folder, file), file).record()


def _required(found: T | None, file: str) -> T:
    if found is None:
        raise VerificationError(f"{file} has no receipt.", "Run the same command again.")
    return found


def verify(workspace: Workspace, not_finite: list[str]) -> None:
    """Check the staged export as a whole. `not_finite` joins the results of `verify_file`."""
    with pool_for(workspace) as pool:
        plan, staged = workspace.plan(), manifest.without_card(read_manifest(workspace))
        _refuse_not_finite(not_finite, staged)
        checked = frozenset(plan.summary.weight_files)
        _check_files(workspace.export, staged, pool, plan.pinned_job, checked, workspace.url)
        # From here on the export is known to be of one save, so the trainer may delete that save.
        if (touched := plan.touched_inputs()) and not repeat.reproduces(workspace, staged, pool):
            raise changed_during_run(touched[0])


def _refuse_not_finite(not_finite: list[str], export: Manifest) -> None:
    if faults := finite.find_faults(not_finite, export):
        raise VerificationError(
            f"These tensors hold NaN or Inf: {some(faults, 50)}. The training has diverged, or "
            "a file is damaged.",
            "Export an earlier checkpoint. Pass --no-check-finite only to study the fault, or if "
            "the model's own code puts these values there.",
        )


def verify_published(workspace: Workspace) -> None:
    """Check that the destination, which already is this job's export, is still whole.

    Nothing is published here, so NaN or Inf in the export only gets a warning.
    """
    with pool_for(workspace) as pool:
        plan, search = workspace.plan(), finite.Search()
        if plan.needs_byte_check:
            _refuse_other_content(workspace, pool)
        look = search.look_at if workspace.check_finite else None
        try:
            found = check_export(pin(workspace.dest), pool, plan.pinned_job, look=look)
        except VerificationError as error:
            remedy = f"{error.remedy} To export it again, pass --overwrite.".lstrip()
            raise VerificationError(error.cause, remedy) from error
    if faults := finite.find_faults(search.names, found):
        cause = f"The export at {redact(workspace.dest)} holds NaN or Inf: {some(faults)}."
        log.warning(Message(cause, "Export an earlier checkpoint in its place."))


def _refuse_other_content(workspace: Workspace, pool: WorkerPool) -> None:
    found = manifest.without_card(manifest.require(workspace.dest))
    if not repeat.reproduces(workspace, found, pool):
        raise TakenError(
            f"{workspace.dest} already holds another export: its source has changed since, or "
            "another version of ckptflow made it.",
            "Choose another destination, or pass --overwrite.",
        )


def check_export(
    folder: str, pool: WorkerPool, job: Job | None = None, look: Look | None = None
) -> Manifest:
    """Verify a published export, and return its manifest."""
    found = manifest.without_card(manifest.require(folder))
    _check_files(folder, found, pool, job, look=look)
    return found


def _check_files(
    folder: str,
    found: Manifest,
    pool: WorkerPool,
    job: Job | None,
    checked: frozenset[str] = frozenset(),
    url_of: Callable[[str], str] | None = None,
    look: Look | None = None,
) -> None:
    """Verify an export at the level `reload`, and against its source if `job` asks for that.

    The `checked` files are not read again. `url_of` finds files that may lie outside `folder`.
    `look` is called with the elements of every tensor that is read.
    """
    places = _places(folder, found, url_of)
    for name, record in found["files"].items():
        if name not in checked:
            read_back(places[name], record, pool, look)
            _open_with_safetensors(places[name], record)
    files = locate_files(folder, found, url_of)
    drop_spare_memory()  # a large manifest and the export's metadata are about to be held at once
    try:
        with without_gc():
            check_reloaded(Folder(folder, Inputs(elsewhere=files)), found, places, pool)
    except (SourceError, OptionError) as error:
        # The reader's remedy is meant for a trainer's checkpoint, so it is left out.
        raise VerificationError(f"The export does not reload: {error.cause}") from error
    log.info("Verified: every byte is stored as it was written")
    if job and job.verify == "source":
        _compare_with_source(folder, files, job)


def locate_files(
    folder: str, found: Manifest, url_of: Callable[[str], str] | None
) -> dict[str, Entry]:
    """Return each file of an export, by the URL that it would have in `folder`."""
    places = _places(folder, found, url_of)
    present = store(folder).stat_all(places.values())
    if lost := [url for url in places.values() if url not in present]:
        raise VerificationError(f"{some(lost)} is missing.")
    return {urls.join(folder, name): present[url] for name, url in places.items()}


def _places(folder: str, found: Manifest, url_of: Callable[[str], str] | None) -> dict[str, str]:
    return {name: url_of(name) if url_of else urls.join(folder, name) for name in found["files"]}


def _is_local_safetensors(url: str) -> bool:
    return url.endswith(".safetensors") and urls.is_local(url)


def _open_with_safetensors(path: str, record: FileRecord) -> None:
    """Check that the safetensors library finds the recorded names and shapes in a file."""
    if not (record["tensors"] and _is_local_safetensors(path)):
        return
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise VerificationError(f"The safetensors library cannot open {path}: {error}") from error
    if shapes != {p.name: header_shape(BY_NAME[p.dtype], p.shape) for p in record["tensors"]}:
        raise VerificationError(f"The safetensors library finds other tensors in {path}.")


def _compare_with_source(folder: str, files: dict[str, Entry], job: Job) -> None:
    from ckptcore import crosscheck  # imports torch

    with crosscheck.local_copy(folder, files) as path:
        crosscheck.compare_with_source(path, job)
        log.info("Verified: the export equals the source as torch loads it")
