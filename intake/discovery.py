"""Which checkpoints and exports there are under a site's roots."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptcore.checkpoint.find_model import is_training_state
from ckptcore.containers import manifest
from ckptcore.formats import detection
from ckptcore.formats.hf.index import USUAL_FILES
from ckptcore.formats.steps import step_of
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs
from ckptflow.intake.runs import UNNUMBERED, folders_between, is_step
from ckptflow.intake.site import Site

log = logging.getLogger(__name__)

MAX_DEPTH = 8  # below a root


class Found(NamedTuple):
    source: str
    name: str  # its export's, unless that would collide
    is_final: bool = False  # whether it lies in its run's own folder

    @property
    def path(self) -> str:
        return f"{self.name}/final".lstrip("/") if self.is_final else self.name


def steps_in(folder: Folder) -> list[str]:
    """The names of the folders that a trainer has saved checkpoints in, if this is a run."""
    return [
        name
        for name, entry in folder.entries.items()
        if entry.is_folder
        and (is_step(entry.url) or name in UNNUMBERED)
        and not detection.is_inner_folder(name)
    ]


def final_model(folder: Folder) -> str | None:
    """The source that is the model which lies in a run's own folder, beside its steps."""
    source = detection.detect(folder) if steps_in(folder) else None
    if source is None or not source.is_loose:
        return folder.url if source else None
    # As a folder it would stand for the steps too. An index sorts after its shards.
    names = [n for n in folder.names if USUAL_FILES.fullmatch(n) and detection.is_weight_file(n)]
    return urls.join(folder.url, max(names)) if names else None


def checkpoints_under(site: Site) -> Iterator[Found]:
    for folder in _folders(site.sources, skip=site.exports):
        with _passing_over(folder):
            yield from (found for found in _checkpoints_in(folder, site) if _is_wanted(site, found))


def _is_wanted(site: Site, found: Found) -> bool:
    """A glob that matches a folder holds for all in it."""
    paths = [site.name_of(path) for path in folders_between(site.sources, found.source)]
    paths.append(found.path)

    def matches(globs: tuple[str, ...]) -> bool:
        relative = (site.name_of(glob).removeprefix("./") for glob in globs)
        return any(fnmatchcase(path, glob) for glob in relative for path in paths)

    return (not site.only or matches(site.only)) and not matches(site.skip)


def _checkpoints_in(folder: Folder, site: Site) -> list[Found]:
    source = detection.detect(folder)
    if source is None or manifest.NAME in folder.names:
        return []
    if final := final_model(folder):
        return [Found(final, site.name_of(folder.url), is_final=True)]
    if folder.url == site.sources:
        return []
    if is_training_state(urls.name(folder.url)):  # such as Accelerate's `optimizer_0`
        return []
    if "modules.json" in folder.at(urls.parent(folder.url)).names:
        return []  # a layer of a sentence-transformers model
    outer = folder.at(detection.outer_folder(folder.url))
    is_inner = outer.url not in (folder.url, site.sources)
    if is_inner and (around := detection.detect(outer)) and not around.is_loose:
        return []  # the outer folder is a checkpoint itself, and stands for this one
    if source.is_loose and any(map(_is_checkpoint, folder.subfolders())):
        return []
    # An inner folder that is a step has a name of its own.
    named = outer.url if is_inner and step_of(urls.name(folder.url)) is None else folder.url
    name = site.name_of(named)
    if source.separate_files and (files := source.separate_files(folder)):
        found = [Found(urls.join(folder.url, file), f"{name}/{file}") for file in files]
        others = {each.source for each in found}  # Lightning's last.ckpt may be a link to one
        return [each for each in found if urls.real(each.source) not in others - {each.source}]
    return [Found(folder.url, name)]


def _is_checkpoint(folder: Folder) -> bool:
    with suppress(PermissionError):
        return detection.detect(folder) is not None
    return False


@contextmanager
def _passing_over(folder: Folder) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        log.warning(f"Passing over {folder.url}: {error}")


def exports_under(root: str) -> list[str]:
    return [folder.url for folder in _folders(root) if manifest.NAME in folder.names]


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
