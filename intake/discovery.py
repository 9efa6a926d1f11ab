"""Finds the checkpoints and the exports under a site's roots."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptcore.checkpoint.find_model import is_training_state
from ckptcore.containers import manifest
from ckptcore.formats import detection
from ckptcore.formats.steps import step_of
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptflow.intake.listings import Listings, is_link
from ckptflow.intake.runs import folders_between
from ckptflow.intake.site import Site

log = logging.getLogger(__name__)

MAX_DEPTH = 8  # below a root


class Found(NamedTuple):
    """A checkpoint under the source root."""

    source: str
    name: str  # of its export, unless that name would collide
    is_final: bool = False  # whether it lies in its run's own folder

    @property
    def path(self) -> str:
        """The checkpoint's name in reports."""
        return f"{self.name}/final".lstrip("/") if self.is_final else self.name


def find_checkpoints(site: Site, listings: Listings, top: str | None = None) -> Iterator[Found]:
    """Find the checkpoints that the site sweeps, under its source root or the folder `top`."""
    for folder in _folders(top or site.sources, listings, skip=site.exports):
        with _passing_over(folder):
            found = _checkpoints_in(folder, site, listings)
            yield from (each for each in found if _is_wanted(site, each))


def find_exports(top: str, listings: Listings) -> list[str]:
    return [folder.url for folder in _folders(top, listings) if manifest.NAME in folder.names]


def _is_wanted(site: Site, found: Found) -> bool:
    """Apply `only` and `skip`. A glob that matches a folder holds for everything in it."""
    paths = [site.name_of(path) for path in folders_between(site.sources, found.source)]
    paths.append(found.path)

    def matches(globs: tuple[str, ...]) -> bool:
        relative = (site.name_of(glob).removeprefix("./") for glob in globs)
        return any(fnmatchcase(path, glob) for glob in relative for path in paths)

    return (not site.only or matches(site.only)) and not matches(site.skip)


def _checkpoints_in(folder: Folder, site: Site, listings: Listings) -> list[Found]:
    source = listings.format_of(folder.url)
    if source is None or manifest.NAME in folder.names:
        return []
    if final := listings.final_model(folder.url):
        return [Found(final, site.name_of(folder.url), is_final=True)]
    if folder.url == site.sources:
        return []
    if is_training_state(urls.name(folder.url)):  # such as Accelerate's `optimizer_0`
        return []
    if listings.file(urls.parent(folder.url), "modules.json"):
        return []  # a layer of a sentence-transformers model
    outer = detection.outer_folder(folder.url)
    is_inner = outer not in (folder.url, site.sources)
    if is_inner and (around := listings.format_of(outer)) and not around.is_loose:
        return []  # the outer folder is a checkpoint itself, and stands for this folder
    if source.is_loose and any(_is_checkpoint(each, listings) for each in folder.subfolders()):
        return []
    # An inner folder that is a step has a name of its own.
    name = site.name_of(
        outer if is_inner and step_of(urls.name(folder.url)) is None else folder.url
    )
    if source.separate_files and (files := source.separate_files(folder)):
        found = [Found(urls.join(folder.url, file), f"{name}/{file}") for file in files]
        sources = {each.source for each in found}  # Lightning's last.ckpt may link to one of them
        return [f for f in found if not (is_link(f.source) and urls.real(f.source) in sources)]
    return [Found(folder.url, name)]


def _is_checkpoint(folder: Folder, listings: Listings) -> bool:
    with suppress(PermissionError):
        return listings.format_of(folder.url) is not None
    return False


@contextmanager
def _passing_over(folder: Folder) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        log.warning(f"Passing over {folder.url}: {error}")


def _folders(top: str, listings: Listings, skip: str | None = None) -> Iterator[Folder]:
    """Walk down from `top`, without symlinks, hidden folders and those that refuse a listing."""
    level = [listings.folder(top)]
    for _ in range(MAX_DEPTH + 1):
        below = []
        for folder in level:
            with _passing_over(folder):
                below += folder.subfolders()
                yield folder
        level = [folder for folder in below if folder.url != skip and not is_link(folder.url)]
