"""plan: describe the source, apply the transforms, lay out the files, and write that down."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, Literal, Payload, Role
from ckptcore.errors import parsing, redact, storage_faults
from ckptcore.job.options import Job
from ckptcore.storage import store, urls
from ckptcore.storage.folder import Inputs
from ckptcore.targets import TARGETS
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.stored import leaves
from ckptcore.tensors.views import Replicated
from ckptcore.transforms.apply import Prepared, prepare
from ckptcore.util.gc_pause import without_gc
from ckptcore.version import VERSION
from ckptcore.workspace import destination, plan_codec
from ckptcore.workspace.plan_store import Model, Outline, Plan, PlannedFile, Work
from ckptcore.workspace.run import Run

log = logging.getLogger(__name__)

_RANK_GROUPS = 16  # as many as a picture of ranks and files can show


class Planned(Model):
    work: Work
    outline: Outline
    is_published: bool  # the destination is this very export already


class Draft(NamedTuple):
    plan: Plan
    prepared: Prepared
    layouts: list[FileLayout]
    is_published: bool


def draft(job: Job) -> Draft:
    """Everything that can be decided and refused without writing. `job` has absolute paths."""
    inputs = Inputs(job.within)
    with storage_faults(), without_gc():
        prepared = prepare(job, inputs)
        with parsing(f"The config or the values of {job.source}"):
            layouts = TARGETS[job.to](prepared.export, job, inputs) + _side_files(prepared, job)
        if job.reference_logits:
            inputs.check(job.reference_logits)
        used = sorted(inputs.used.values())
        fingerprint = xxh3_128_hexdigest(plan_codec.line([job.recipe(), [e[:3] for e in used]]))
        is_published = not job.overwrite and destination.is_this_export(job, fingerprint)
        if not is_published:
            destination.check_free(job, _weight_files(prepared, job, inputs))
            prepared.export.warnings += destination.warnings(job.dest)
        outline = _outline(job, prepared, layouts)
    plan = Plan(job=job, fingerprint=fingerprint, inputs=used, outline=outline)
    return Draft(plan, prepared, layouts, is_published)


def plan(run: Run) -> Planned:
    drafted = draft(run.job)
    outline = drafted.plan.outline
    log.info(f"{outline.source} is a {outline.format} checkpoint of {outline.ranks} rank(s)")
    for note in outline.notes:
        log.info(note)
    for warning in outline.warnings:
        log.warning(warning)
    # Another version may lay out the same job differently, so its files are not resumed.
    work = run.begin(f"{drafted.plan.fingerprint}-{VERSION}")
    with storage_faults(), without_gc():
        _write_down(drafted, run, work)
    return Planned(work=work, outline=outline, is_published=drafted.is_published)


def _write_down(drafted: Draft, run: Run, work: Work) -> None:
    place = run.staging.store
    run.staging.clear(keep=work.folder)
    place.remove(work.drafts)
    place.make_folder(work.export)
    files = {urls.join(work.export, file.name) for file in drafted.layouts}
    staged = _keep_only(files, work.export)
    for folder in (work.in_plan(), work.receipts, work.drafts, *set(map(urls.parent, files))):
        place.make_folder(folder)
    if not drafted.is_published:
        destination.check_space(run.staging.url, drafted.plan.outline.size - staged)
        run.crew.each(lambda file: _write_layout(file, work, run), drafted.layouts)
        place.write_bytes(work.duplicates, b"".join(_duplicates(drafted.prepared)))
    place.write_bytes(work.in_plan("plan.json"), plan_codec.line(drafted.plan.model_dump()))
    place.write_bytes(work.running, b"on")


def _keep_only(wanted: set[str], folder: str) -> int:
    """The bytes already staged. A run that died after publishing left the old export here."""
    place, size = store(folder), 0
    for name in os.listdir(folder) if place.is_local else place.entries(folder):
        entry = None if os.path.islink(url := urls.join(folder, name)) else place.stat(url)
        if entry and entry.is_folder and any(file.startswith(f"{url}/") for file in wanted):
            size += _keep_only(wanted, url)
        elif entry and not entry.is_folder and url in wanted:
            size += entry.size
        else:
            place.remove(url)
    return size


def _write_layout(file: FileLayout, work: Work, run: Run) -> None:
    lines = [plan_codec.line(file.nbytes)]
    for part in file.parts:
        run.crew.pulse()
        lines.append(plan_codec.dump_part(part))
    run.staging.store.write_bytes(work.layout(file.name), b"".join(lines))


def _side_files(prepared: Prepared, job: Job) -> list[FileLayout]:
    export = prepared.export
    files = [
        FileLayout(name, Role.SIDE, [Payload.copy(name, Blob(entry.url, 0, entry.size))])
        for name, entry in sorted(export.assets.items())
    ]
    if export.config:
        role = Role.MARKER if job.to == "hf" else Role.SIDE
        files.append(FileLayout("config.json", role, [Literal(dump_json(export.config))]))
    return files


def _weight_files(prepared: Prepared, job: Job, inputs: Inputs) -> list[str]:
    """The files that are read, which may be symlinks into the destination.

    Side files from elsewhere are left out, since those may well come from the old export.
    """
    side = {entry.url for entry in prepared.export.assets.values()} | {job.file_map, job.sharding}
    return [
        url
        for url in inputs.used
        if urls.parent(url) == prepared.source.url
        or not (url in side or urls.name(url) == "config.json")
    ]


def _duplicates(prepared: Prepared) -> Iterator[bytes]:
    """For dedup: per line a kind, a name, and nodes that must be equal."""
    seen: set[int] = set()
    for name, tensor in prepared.export.tensors.items():
        for node in tensor.walk():
            if isinstance(node, Replicated) and id(node) not in seen:
                seen.add(id(node))
                copies = map(plan_codec.dump_node, (node.inner, *node.copies))
                yield plan_codec.line(["replica", name, list(copies)])
    if prepared.tie:
        name, *pair = prepared.tie
        yield plan_codec.line(["tie", name, [plan_codec.dump_node(node) for node in pair]])


def _from_ranks(payloads: list[Payload], source: Checkpoint, per_group: int) -> Counter[int]:
    """Roughly how many bytes each group of ranks gives: a tensor's pieces count as equal."""
    by_file: dict[str, int] = {}
    for payload in payloads:
        pieces = leaves(payload.node)
        share = payload.nbytes // max(len(pieces), 1)
        for leaf in pieces:
            by_file[leaf.file] = by_file.get(leaf.file, 0) + share
    by_group: Counter[int] = Counter()
    for url, size in by_file.items():
        by_group[source.ranks.get(url, 0) // per_group] += size
    return by_group


def _outline(job: Job, prepared: Prepared, layouts: list[FileLayout]) -> Outline:
    source, export = prepared.source, prepared.export
    per_group = -(-source.world_size // _RANK_GROUPS)
    files = []
    for file in layouts:
        payloads = [part for part in file.parts if isinstance(part, Payload) and part.region]
        files.append(
            PlannedFile(
                name=file.name,
                size=file.nbytes,
                role=file.role,
                tensors=len(payloads),
                from_ranks=_from_ranks(payloads, source, per_group),
            )
        )
    return Outline(
        source=redact(source.url),
        format=source.format,
        ranks=source.world_size,
        ranks_per_group=per_group,
        dest=redact(job.dest),
        to=job.to,
        tensors=len(export.tensors),
        files=files,
        notes=[redact(note) for note in export.notes],
        warnings=export.warnings,
    )
