"""Recognizes a destination that already holds this job's export, and describes that export."""

from zlib_ng.zlib_ng import crc32

from ckptcore.containers.layout import FileLayout, RawBytes
from ckptcore.containers.manifest import FileRecord, Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.errors import OptionError
from ckptcore.job.options import Job
from ckptcore.publishing.privacy import PRIVATE, public_value
from ckptcore.report import Message
from ckptcore.storage.base import Entry
from ckptcore.workspace import fingerprints
from ckptcore.workspace.plan_store import Summary, Workspace

_CHECKS = ("verify", "check_finite")


def has_same_fingerprint(job: Job, inputs: list[Entry], found: Manifest) -> bool:
    """Whether the same job made the export, from files that nothing has touched since."""
    return found["fingerprint"] == fingerprints.strict(job, inputs)


def has_same_job(job: Job, found: Manifest, files: list[FileLayout]) -> bool:
    """Whether the export has this job's options, real paths and file sizes.

    The source may have been saved again since, or only linked or made readable. `reproduces`
    tells these cases apart.
    """
    sizes = {name: record["size"] for name, record in found["files"].items()}
    return _has_same_options(job, found) and sizes == {file.name: file.nbytes for file in files}


def _has_same_options(job: Job, found: Manifest) -> bool:
    if found.get("is_public"):
        options = public_value(job.output_options())
        return bool(options == {k: v for k, v in found["job"].items() if k not in _CHECKS})
    try:
        recorded = Job.parse({**found["job"], "dest": job.dest, "verify": "reload"})
    except OptionError:
        return False
    before, now = (fingerprints.with_real_paths(j).output_options() for j in (recorded, job))
    return before == now


def reproduces(workspace: Workspace, export: Manifest, pool: WorkerPool) -> bool:
    """Whether the plan, run on the source as it is now, gives every byte of `export`."""
    return all(
        stream(workspace.sections(file)[1], pool).record == record
        for file, record in export["files"].items()
    )


def summary_of(found: Manifest, planned: Summary, files: list[FileLayout]) -> Summary:
    """Describe the export that is there, given the `planned` summary and `files` of its job.

    Another version of ckptflow may have written other files for the same job. Such an export
    stays, with a warning, and nothing is claimed about whether it loads.
    """
    model = found.get("model")
    if not _has_same_layout(found, files):
        warning = Message(
            f"ckptflow {found['ckptflow_version']} made this export, with other files, names, "
            "dtypes or config than this version writes. The export is left as it is.",
            "To export it again, pass --overwrite.",
        )
        names = {piece.name for record in found["files"].values() for piece in record["tensors"]}
        update = {"checked": "nothing", "loads": None, "tensors": len(names)}
        update["names"] = model["names"] if model else "stored"
        return planned.model_copy(update=update | {"messages": [*planned.messages, warning]})
    if model is None:
        return planned
    verdict = {"checked": model["checked"], "loads": model["loads"]}
    recorded = [
        Message(text) for text in model["warnings"] if text not in (*planned.warnings, PRIVATE)
    ]
    return planned.model_copy(update=verdict | {"messages": [*planned.messages, *recorded]})


def _has_same_layout(found: Manifest, files: list[FileLayout]) -> bool:
    records = found["files"]
    return records.keys() == {file.name for file in files} and all(
        _fits_record(file, records[file.name]) for file in files
    )


def _fits_record(file: FileLayout, record: FileRecord) -> bool:
    """Compare all that is known without reading the source: size, tensors and literal content."""
    match file.sections:
        case [RawBytes(data=data)] if f"{crc32(data):08x}" != record["crc32"]:
            return False
    recorded = [(piece.name, piece.dtype) for piece in record["tensors"]]
    return record["size"] == file.nbytes and file.tensors() == recorded
