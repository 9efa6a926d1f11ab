"""Whether a destination is the export of this very job already, and what to say of it."""

from zlib_ng.zlib_ng import crc32

from ckptcore.containers.layout import FileLayout, RawBytes, Role, TensorBytes
from ckptcore.containers.manifest import FileRecord, Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.errors import OptionError
from ckptcore.job.options import Job
from ckptcore.report import Message
from ckptcore.storage.base import Entry
from ckptcore.workspace import fingerprints
from ckptcore.workspace.plan_store import Summary, Workspace


def has_same_fingerprint(job: Job, inputs: list[Entry], found: Manifest) -> bool:
    return found["fingerprint"] == fingerprints.strict(_as_recorded(job, found), inputs)


def has_same_job(job: Job, found: Manifest, files: list[FileLayout]) -> bool:
    """Whether only the content can tell: it is the same job on paths that lead to the same files.

    Those may have been saved again since, or merely linked or made readable.
    """
    try:
        theirs = Job.parse({**found["job"], "dest": job.dest, "verify": "reload"})
    except OptionError:
        return False
    options = (
        fingerprints.with_real_paths(j).output_options() for j in (theirs, _as_recorded(job, found))
    )
    # Older versions carried fewer side files.
    known = (
        f for f in files if "model" in found or f.role is not Role.SIDE or f.name in found["files"]
    )
    sizes = {f.name: f.nbytes for f in known if is_compared(f.name, found)}
    recorded = {n: r["size"] for n, r in found["files"].items() if is_compared(n, found)}
    return next(options) == next(options) and sizes == recorded


def is_compared(file: str, found: Manifest) -> bool:
    """Older versions wrote another config for the same source."""
    return "model" in found or file != "config.json"


def gives(workspace: Workspace, file: str, record: FileRecord, pool: WorkerPool) -> bool:
    """Whether the source, as it is now, gives the file that has this record."""
    return stream(workspace.sections(file)[1], pool).record == record


def _as_recorded(job: Job, found: Manifest) -> Job:
    """A manifest that says nothing of the model is from when all names were the stored ones."""
    is_older = "model" not in found and job.names == "stored"
    return job.model_copy(update={"names": None}) if is_older else job


def summary_of(found: Manifest, planned: Summary, files: list[FileLayout]) -> Summary:
    """`planned` and `files` are what this version would write, and an older one may differ."""
    if "model" in found:
        model = found["model"]
        verdict = {"checked": model["checked"], "loads": model["loads"]}
        recorded = [Message(text) for text in model["warnings"] if text not in planned.warnings]
        return planned.model_copy(update=verdict | {"messages": [*planned.messages, *recorded]})
    if _is_same(found, files):
        return planned
    warning = Message(
        f"ckptflow {found['ckptflow_version']} made this export, with other names, dtypes or "
        "config than the model should have. It is left as it is.",
        "--overwrite corrects it.",
    )
    names = {piece["name"] for record in found["files"].values() for piece in record["tensors"]}
    update = {"names": "stored", "checked": "nothing", "loads": None, "tensors": len(names)}
    return planned.model_copy(update=update | {"messages": [*planned.messages, warning]})


def _is_same(found: Manifest, files: list[FileLayout]) -> bool:
    for file in files:
        record = found["files"].get(file.name)
        tensors = [s for s in file.sections if isinstance(s, TensorBytes) and s.region]
        if record is None or record["size"] != file.nbytes:
            return False
        if [(t.name, t.node.dtype.name) for t in tensors] != [
            (p["name"], p["dtype"]) for p in record["tensors"]
        ]:
            return False
        match file.sections:
            case [RawBytes(data=data)] if f"{crc32(data):08x}" != record["crc32"]:
                return False
    return True
