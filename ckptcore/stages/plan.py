"""plan: describe the source, apply the transforms, lay out the files, and write that down."""

import logging
from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role, TensorBytes
from ckptcore.errors import StorageError, redact, storage_faults
from ckptcore.formats import registry
from ckptcore.formats.assets import is_license
from ckptcore.formats.pinning import at_commits, find_commits
from ckptcore.formats.steps import with_steps_chosen
from ckptcore.job.options import Job
from ckptcore.publishing.mlflow_registry import require_mlflow
from ckptcore.publishing.side_files import public_export
from ckptcore.stages import evaluate, repeat
from ckptcore.stages.gate import require_program
from ckptcore.stages.reference import choose_reference
from ckptcore.storage import hub_urls, store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.views import Replicated
from ckptcore.transforms.context import Context
from ckptcore.transforms.export import Conversion, build_export
from ckptcore.util.gc_pause import without_gc
from ckptcore.util.sizes import format_size
from ckptcore.version import VERSION
from ckptcore.workspace import destination, fingerprints, hub_uploads, overwrite, plan_codec
from ckptcore.workspace.plan_store import (
    FoundReference,
    Frozen,
    Plan,
    PlannedFile,
    Summary,
    Workspace,
)
from ckptcore.workspace.run import Run

log = logging.getLogger(__name__)

_RANK_GROUPS = 16  # as many as a picture of ranks and files can show


class PlanReceipt(Frozen):
    workspace: Workspace
    summary: Summary
    is_published: bool  # the destination is this very export already
    needs_evaluation: bool


class ExportLayout(NamedTuple):
    plan: Plan
    conversion: Conversion
    files: list[FileLayout]
    is_published: bool


class _Draft(NamedTuple):
    """All of a plan that does not depend on the destination, which is most of the work."""

    job: Job  # with its steps chosen
    commits: dict[str, str]
    inputs: Inputs
    conversion: Conversion
    files: list[FileLayout]
    reference: FoundReference | None


_ahead: dict[Job, _Draft] = {}  # one at most, since it is large


def plan_ahead(job: Job) -> None:
    """Raises as planning would for this source. Otherwise the next plan of `job` uses the work."""
    _ahead.clear()
    with storage_faults(), without_gc():
        _ahead[job.absolute()] = _draft(job.absolute())


def _draft(job: Job) -> _Draft:
    if job.gate:
        require_program(job.gate)
    if job.register_as:
        require_mlflow()
    chosen = with_steps_chosen(job)
    job = at_commits(chosen, commits := find_commits(chosen))
    context = Context(job, inputs := Inputs(job.within))
    conversion = build_export(job.source, context)
    if job.has_card:
        conversion = conversion._replace(export=public_export(conversion.export))
    files = registry.target(_as_written(job, conversion).to).lay_out(conversion.export, job, inputs)
    evaluate.check_options(job, conversion.export, inputs)
    reference = choose_reference(job, conversion, context)
    files += _side_files(conversion, job)
    return _Draft(chosen, commits, inputs, conversion, files, reference)


def _as_written(job: Job, conversion: Conversion) -> Job:
    return job.model_copy(update={"to": "peft"}) if conversion.export.adapter_config else job


def lay_out_export(job: Job, is_fresh: bool = False) -> ExportLayout:
    """Everything that can be decided and refused without writing. `job` has absolute paths.

    `is_fresh` says that the destination's export has only just been published, so that even
    `--overwrite` need not write it again.
    """
    with storage_faults(), without_gc():
        draft = _ahead.pop(job) if job in _ahead else _draft(job)
        job, commits, inputs, conversion, layouts, reference = draft
        layouts = _without_own_license(layouts, job.dest)
        used = sorted(inputs.used.values())
        fingerprint, found = fingerprints.strict(job, used), destination.export_at(job.dest)
        summary = _summary(_as_written(job, conversion), conversion, layouts)
        is_published = needs_byte_check = False
        if found and (is_fresh or not job.overwrite):
            is_published = repeat.has_same_fingerprint(job, used, found)
        if found and not is_published and not job.overwrite:
            is_published = needs_byte_check = repeat.has_same_job(job, found, layouts)
        if found and is_published:
            summary = repeat.summary_of(found, summary, layouts)
        else:
            old = destination.check_free(job, _weight_files(conversion, job, inputs))
            overwrite.check_planned(job, summary, old)
            summary.messages.extend(destination.warnings(job, old, {f.name for f in layouts}))
    plan = Plan(
        job=job,
        commits=commits,
        fingerprint=fingerprint,
        inputs=used,
        summary=summary,
        adapters=conversion.export.adapters,
        reference=reference,
        needs_byte_check=needs_byte_check,
    )
    if hub_urls.parse(job.dest) and not is_published:
        size, folder = hub_uploads.disk_needed(plan), destination.staging_of(job.dest).url
        summary.notes.append(f"The upload needs {format_size(size)} of local disk, in {folder}")
    return ExportLayout(plan, conversion, layouts, is_published)


def _without_own_license(files: list[FileLayout], dest: str) -> list[FileLayout]:
    """A licence that the user has put into a repository stays there."""
    if not (hub_urls.parse(dest) and any(is_license(file.name) for file in files)):
        return files
    theirs = store(dest).entries(dest).keys() - destination.staging_of(dest).contents().keys()
    return [file for file in files if not (is_license(file.name) and file.name in theirs)]


def plan(job: Job) -> PlanReceipt:
    run = Run.holding(job.dest)
    layout = lay_out_export(run.job, is_fresh=run.has_recovered)
    summary = layout.plan.summary
    log.info(f"{summary.source} is a {summary.format} checkpoint of {summary.ranks} rank(s)")
    for note in summary.notes:
        log.info(note)
    for warning in summary.warnings:
        log.warning(warning)
    # Another version may lay out the same job differently, so its files are not resumed.
    name = f"{fingerprints.loose(run.job, layout.plan.inputs)}-{VERSION}"
    workspace = run.begin(name, layout.plan.fingerprint)
    with storage_faults(), without_gc():
        workspace = _write_down(layout, run, workspace)
    return PlanReceipt(
        workspace=workspace,
        summary=summary,
        is_published=layout.is_published,
        needs_evaluation=run.job.runs_model or layout.plan.reference is not None,
    )


def _write_down(layout: ExportLayout, run: Run, workspace: Workspace) -> Workspace:
    staging, place = run.staging, run.staging.store
    if waiting := staging.only_copy():
        raise StorageError(
            f"{waiting} is the only copy of a model, whose publishing broke off.",
            f"Free {staging.dest} and run `ckptflow clean {staging.dest} --remove`, or delete it.",
        )
    staging.clear(keep=workspace.folder)
    place.remove(workspace.drafts)
    for folder in (workspace.in_plan(), workspace.receipts, workspace.drafts, workspace.export):
        place.make_folder(folder)
    files = {urls.join(workspace.export, file.name) for file in layout.files}
    staged = staging.keep_only(workspace.export, files)
    for folder in {workspace.export, *map(urls.parent, files)}:
        place.make_folder(folder)
    if not layout.is_published:
        workspace = staging.prepare(workspace, layout.plan, staged)
        place.write_bytes(workspace.duplicates, b"".join(_duplicates(layout.conversion)))
        workspace.leave_check_request(layout.conversion.check.request)
    if not layout.is_published or layout.plan.needs_byte_check:
        run.pool.each_waiting(lambda file: _write_layout(file, workspace, run), layout.files)
    place.write_bytes(workspace.in_plan("plan.json"), plan_codec.line(layout.plan.model_dump()))
    place.write_bytes(workspace.running, b"on")
    return workspace


def _write_layout(file: FileLayout, workspace: Workspace, run: Run) -> None:
    lines = BytesIO()
    lines.write(plan_codec.line(file.nbytes))
    for section in file.sections:
        run.pool.raise_if_stopped()
        lines.writelines(plan_codec.dump_section(section))
    run.staging.store.write_bytes(workspace.layout(file.name), lines.getvalue())


def _side_files(conversion: Conversion, job: Job) -> list[FileLayout]:
    export = conversion.export
    files = [_side_file(name, export.side_files[name]) for name in sorted(export.side_files)]
    if export.config:
        role = registry.target(job.to).config_role
        files.append(FileLayout("config.json", role, [RawBytes(dump_json(export.config))]))
    return files


def _side_file(name: str, content: Entry | bytes) -> FileLayout:
    if isinstance(content, bytes):
        return FileLayout(name, Role.SIDE, [RawBytes(content)])
    return FileLayout(name, Role.SIDE, [TensorBytes.copy(name, Blob(content.url, 0, content.size))])


def _weight_files(conversion: Conversion, job: Job, inputs: Inputs) -> list[str]:
    """The files that are read, which may be symlinks into the destination.

    Side files from elsewhere are left out, since those may well come from the old export.
    """
    copied = (file for file in conversion.export.side_files.values() if isinstance(file, Entry))
    side = {*(entry.url for entry in copied), job.file_map, job.sharding, job.source_names}
    return [
        url
        for url in inputs.used
        if urls.parent(url) == conversion.source.url
        or not (url in side or urls.name(url).endswith("config.json"))
    ]


def _duplicates(conversion: Conversion) -> Iterator[bytes]:
    """For dedup: per line a kind, a name, and nodes that must be equal."""
    seen: set[int] = set()
    for name, tensor in conversion.export.tensors.items():
        for node in tensor.walk():
            if isinstance(node, Replicated) and id(node) not in seen:
                seen.add(id(node))
                copies = [copy.encode() for copy in (node.inner, *node.copies)]
                yield plan_codec.line(["replica", name, copies])
    for tie in conversion.export.ties:
        pair = [tie.kept_node.encode(), tie.copy_node.encode()]
        kind = "tie" if tie.has_switch else "shared"
        yield plan_codec.line([kind, f"{tie.copy} to {tie.kept}", pair])
    optimizer = conversion.export.optimizer
    for name, *nodes in optimizer.proofs if optimizer else ():
        yield plan_codec.line(["master", name, [node.encode() for node in nodes]])


def _planned_file(file: FileLayout, source: Checkpoint, per_group: int) -> PlannedFile:
    by_group: Counter[int] = Counter()
    for url, size in file.bytes_by_source().items():
        by_group[source.ranks.get(url, 0) // per_group] += size
    tensors = len(file.tensors())
    return PlannedFile(
        name=file.name, size=file.nbytes, role=file.role, tensors=tensors, from_ranks=by_group
    )


def _summary(job: Job, conversion: Conversion, layouts: list[FileLayout]) -> Summary:
    source, export = conversion.source, conversion.export
    per_group = -(-source.world_size // _RANK_GROUPS)
    return Summary(
        source=redact(source.file or source.url),
        format=source.format,
        ranks=source.world_size,
        ranks_per_group=per_group,
        dest=redact(job.dest),
        to=job.to,
        names=export.naming,
        checked=conversion.check.result.checked,
        loads=conversion.check.result.loads,
        tensors=len(export.tensors),
        files=[_planned_file(file, source, per_group) for file in layouts],
        notes=export.report.notes,
        messages=list(export.report.warnings),
    )
