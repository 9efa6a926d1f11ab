"""verify: read each stored file back, then reload the whole export and compare."""

import logging

from ckptcore import sources
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import manifest
from ckptcore.containers.manifest import FileRecord, Manifest, region_of
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import OptionError, SourceError, VerificationError, some
from ckptcore.job.options import Job, Level
from ckptcore.stages.readback import read_back
from ckptcore.storage import store, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.assembly import parts
from ckptcore.tensors.boxes import Region, Shape, range_boxes
from ckptcore.tensors.reader import Reader
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


def verify_file(workspace: Workspace, file: str) -> list[str]:
    """Check every byte of a staged weight file. Returns its tensors that are not finite."""
    with pool_for(workspace) as pool:
        receipt = workspace.receipt(file)
        if receipt is None:
            raise VerificationError(f"{file} has no receipt.")
        return check_file(workspace.export, file, receipt.record, pool, workspace.check_finite)


def verify(workspace: Workspace, not_finite: list[str]) -> None:
    """Finish what `verify_file` began for the weight files, which found `not_finite`."""
    with pool_for(workspace) as pool:
        plan = workspace.plan()
        _refuse_not_finite(not_finite)
        check_export(workspace.export, pool, plan.job, skip=frozenset(plan.summary.weight_files))


def verify_published(workspace: Workspace) -> None:
    """The destination is this job's export already: see that it is still whole."""
    with pool_for(workspace) as pool:
        try:
            check_export(workspace.dest, pool, workspace.plan().job)
        except VerificationError as error:
            raise VerificationError(f"{error} To export it again, pass --overwrite.") from error


def check_export(
    folder: str, pool: WorkerPool, job: Job | None = None, skip: frozenset[str] = frozenset()
) -> Manifest:
    """The level `reload`, and the deeper ones that `job` asks for."""
    found = manifest.read(folder)
    if found is None:
        if not store(folder).stat(folder):
            raise VerificationError(f"{folder} does not exist.")
        raise VerificationError(f"{folder} has no {manifest.NAME}, so it is not a finished export.")
    finite = bool(job and job.check_finite)
    files = {name: record for name, record in found["files"].items() if name not in skip}
    _refuse_not_finite(
        [t for n, r in files.items() for t in check_file(folder, n, r, pool, finite)]
    )
    try:
        _check_reloaded(Folder(folder, Inputs()), found, pool)
    except (SourceError, OptionError) as error:
        raise VerificationError(f"The export does not reload: {error}") from error
    log.info("Verified: every byte reads back as it was written")
    if job and job.verify != "reload":
        _check_deeper(folder, job, job.verify)
    return found


def check_file(
    folder: str, name: str, record: FileRecord, pool: WorkerPool, finite: bool
) -> list[str]:
    url = urls.join(folder, name)
    not_finite = read_back(url, record, pool, finite)
    if name.endswith(".safetensors") and store(url).is_local:
        _open_officially(url, record)
    return not_finite


def _refuse_not_finite(names: list[str]) -> None:
    if names:
        raise VerificationError(f"These tensors hold NaN or Inf: {some(sorted(set(names)), 50)}.")


def _open_officially(path: str, record: FileRecord) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise VerificationError(f"The safetensors library cannot open {path}: {error}") from error
    if shapes != {piece["name"]: piece["shape"] for piece in record["tensors"]}:
        raise VerificationError(f"The safetensors library finds other tensors in {path}.")


def _check_reloaded(folder: Folder, found: Manifest, pool: WorkerPool) -> None:
    """The format's reader must find each tensor in exactly the bytes that were hashed."""
    if stray := [n for n in folder.names if sources.is_weight_file(n) and n not in found["files"]]:
        raise VerificationError(f"{folder.url} has weight files of another save: {some(stray)}.")
    source = sources.detect(folder)
    if source is None or found["job"]["to"] != source.name:
        raise VerificationError(f"{folder.url} is not in the format {found['job']['to']}.")
    reloaded = sources.describe(source, folder)
    _check_places(reloaded, found, pool)


def _check_places(reloaded: Checkpoint, found: Manifest, pool: WorkerPool) -> None:
    shapes: dict[str, tuple[str, Shape]] = {}
    places = set()
    for file, record in found["files"].items():
        for piece in record["tensors"]:
            name, region = piece["name"], region_of(piece)
            known = shapes.get(name, ("", region.box.stop))[1]
            shapes[name] = piece["dtype"], tuple(map(max, known, region.box.stop))
            places.add((name, urls.join(reloaded.url, file), piece["offset"], *_position(region)))
    reader = Reader(stop=pool.stop)

    def check(name: str) -> None:
        node = reloaded.tensors.get(name)
        if node is None or (node.dtype.name, node.shape) != shapes[name]:
            raise VerificationError(f"Tensor {name} is lost or changed when {reloaded.url} loads.")
        for region, leaf in parts(node):
            stored = leaf.locate(reader)
            dense = stored is not None and stored.is_dense(stored.shape)
            if not (stored and dense and (name, *stored.extent[:2], *_position(region)) in places):
                raise VerificationError(f"Tensor {name} loads from the wrong bytes of {leaf.file}.")

    if pool.remote:
        pool.each(check, shapes)
    else:  # nothing waits, so threads would only fight over the interpreter
        for name in shapes:
            check(name)


def _position(region: Region) -> tuple[Shape, ...]:
    """The first and last element of a region, however it is spelled."""
    box, flat = region
    boxes = (
        list(range_boxes(box.shape, *flat)) if flat and box.numel else [box.seen_from(box.start)]
    )
    return (boxes[0].moved(box.start).start, boxes[-1].moved(box.start).stop) if boxes else ()


def _check_deeper(folder: str, job: Job, level: Level) -> None:
    from ckptcore import crosscheck  # imports torch

    with crosscheck.local_copy(folder) as path:
        crosscheck.compare_with_source(path, job)
        log.info("Verified: the export equals the source as torch loads it")
        if level == "model":
            log.info(f"Verified: {crosscheck.run_model(path, job.reference_logits)}")
