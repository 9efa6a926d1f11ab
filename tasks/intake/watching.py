"""Looking at a site's folders: which checkpoints there are, and whether they are finished."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from ckptcore import sources
from ckptcore.checkpoint.find_model import is_training_state
from ckptcore.containers import manifest
from ckptcore.errors import IncompleteError, storage_faults
from ckptcore.job.options import Job
from ckptcore.sources.runs import step_of
from ckptcore.stages.plan import lay_out_export
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs
from ckptflow.tasks.intake.site import Site

MAX_DEPTH = 8  # below a root
_POLL_SECONDS = 2
_ABSENT_SECONDS = 30  # what is not there at all is a typo, or NFS being late
_LOGS = re.compile(r".*(\.(log|out|err|jsonl|csv)|tfevents.*)")  # they may grow for ever


class Found(NamedTuple):
    source: str
    name: str


def snapshot(url: str, depth: int = sources.MAX_DEPTH) -> list[Entry]:
    """The files that may belong to the checkpoint at `url`."""
    entry = store(url).stat(url)
    if entry is None or not entry.is_folder:
        return [entry] if entry else []
    files = []
    for name, inner in store(url).entries(url).items():
        if not inner.is_folder and not _LOGS.fullmatch(name):
            files.append(inner)
        elif inner.is_folder and depth and urls.real(inner.url) == inner.url and name[0] != ".":
            files += snapshot(inner.url, depth - 1)
    return files


def why_unfinished(job: Job, settle_seconds: float) -> str | None:
    """None if the checkpoint is whole and at rest, or has a fault that waiting will not mend."""
    before = snapshot(job.source)
    age = time.time() - max((entry.modified for entry in before), default=0)
    time.sleep(min(max(settle_seconds - age, 0), settle_seconds))
    try:
        lay_out_export(job)
    except IncompleteError as error:
        return str(error)
    except Exception:
        pass  # the conversion meets it again, and reports it
    return None if snapshot(job.source) == before else f"{job.source} is still being written."


@task(task_run_name="wait for the checkpoint", cache_policy=NO_CACHE, persist_result=False)
def wait_until_finished(job: Job, site: Site) -> None:
    started, told = time.monotonic(), None
    with storage_faults():
        while reason := why_unfinished(job, site.settle_seconds):
            waited = time.monotonic() - started
            is_absent = waited >= _ABSENT_SECONDS and not store(job.source).stat(job.source)
            if waited >= site.wait_seconds or is_absent:
                raise IncompleteError(f"{reason} Gave up after waiting {waited:.0f} s.")
            if reason != told:
                get_run_logger().info("Waiting: %s", told := reason)
            time.sleep(_POLL_SECONDS)


def checkpoints_under(site: Site) -> Iterator[Found]:
    for folder in _folders(site.sources, skip=site.exports):
        with _passing_over(folder):
            yield from _checkpoints_in(folder, site)


def _checkpoints_in(folder: Folder, site: Site) -> list[Found]:
    source = sources.detect(folder)
    if source is None or manifest.NAME in folder.names or folder.url == site.sources:
        return []
    if is_training_state(urls.name(folder.url)):  # such as Accelerate's `optimizer_0`
        return []
    if "modules.json" in folder.at(urls.parent(folder.url)).names:
        return []  # a layer of a sentence-transformers model
    outer = folder.at(sources.outer_folder(folder.url))
    is_inner = outer.url not in (folder.url, site.sources)
    if is_inner and (around := sources.detect(outer)) and not around.is_loose:
        return []  # the outer folder is a checkpoint itself, and stands for this one
    if source.is_loose and any(map(_is_checkpoint, folder.subfolders())):
        return []
    # An inner folder that is a step has a name of its own.
    named = outer.url if is_inner and step_of(urls.name(folder.url)) is None else folder.url
    name = named.removeprefix(site.sources).strip("/")
    if source.separate_files and (files := source.separate_files(folder)):
        return [Found(urls.join(folder.url, file), f"{name}/{file}") for file in files]
    return [Found(folder.url, name)]


def _is_checkpoint(folder: Folder) -> bool:
    with suppress(PermissionError):
        return sources.detect(folder) is not None
    return False


@contextmanager
def _passing_over(folder: Folder) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        get_run_logger().warning("Passing over %s: %s", folder.url, error)


def exports_under(site: Site) -> list[str]:
    return [folder.url for folder in _folders(site.exports) if manifest.NAME in folder.names]


def _folders(root: str, skip: str | None = None) -> Iterator[Folder]:
    """No symlinks, no hidden folders, and none that cannot be listed."""
    level = [Folder(root, Inputs())]
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder in level:
            with _passing_over(folder):
                below += folder.subfolders()
                yield folder
        level = [folder for folder in below if urls.real(folder.url) == folder.url != skip]
