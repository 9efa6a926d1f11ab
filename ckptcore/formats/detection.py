"""Finds the checkpoint at a path and describes it. Each format is a module with a `SOURCE`."""

from collections.abc import Iterator

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.find_model import is_training_state
from ckptcore.containers import manifest
from ckptcore.errors import AccessDenied, IncompleteError, OptionError, SourceError, some
from ckptcore.formats.registry import sources
from ckptcore.formats.source import Source
from ckptcore.storage import hub_urls, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.util.gc_pause import without_gc

MAX_DEPTH = 3  # how far below a given folder its one checkpoint may lie


def open_source(url: str, inputs: Inputs) -> Checkpoint:
    source, folder = locate(url, inputs)
    checkpoint = describe(source, folder)
    checkpoint.unread = _unread_weights(folder)
    if checkpoint.unread and not folder.focus:
        others = some(checkpoint.unread, 4)
        checkpoint.report.note(f"Not read, though they may hold weights: {others}")
    return checkpoint


def _unread_weights(folder: Folder) -> list[str]:
    """The files and folders that may hold weights, and that the format's reader did not use."""
    used = {*folder.inputs.used, *map(urls.parent, folder.inputs.used)}
    return [
        name
        for name, entry in folder.entries.items()
        if entry.url not in used
        and (is_inner_folder(name) if entry.is_folder else _is_model_file(name))
    ]


def describe(source: Source, folder: Folder) -> Checkpoint:
    with without_gc():
        return source.describe(folder)


def detect(folder: Folder) -> Source | None:
    return next((source for source in sources().values() if source.detect(folder)), None)


def locate(url: str, inputs: Inputs) -> tuple[Source, Folder]:
    """The one checkpoint at or below `url`."""
    url = urls.normalize(url)
    entry = inputs.stat(url)
    if entry is None:
        if place := hub_urls.parse(url):
            raise IncompleteError(
                f"{url.removeprefix('hf://')} does not exist here or on the Hub.",
                f"If {place.repo} is private, log in with `hf auth login`, or set HF_TOKEN.",
            )
        raise IncompleteError(f"{url} does not exist.")
    if not entry.is_folder:
        folder = Folder(urls.parent(url), inputs, focus=urls.name(url))
        # The last format takes a file that the user names, whatever the file is called.
        return detect(folder) or list(sources().values())[-1], folder
    top = Folder(url, inputs)
    if "model_index.json" in top.names:
        components = some(folder.url for folder in top.subfolders() if detect(folder))
        raise OptionError(
            f"{url} is a diffusers pipeline.", f"Give one of its models: {components}."
        )
    found = list(_find_all(top, MAX_DEPTH))
    # An export that lies beside its checkpoint does not count as a second checkpoint.
    found = [each for each in found if manifest.NAME not in each[1].names] or found
    if len(found) > 1:
        choices = some((folder.url for _, folder in found), 20)
        raise OptionError(
            f"{url} holds {len(found)} checkpoints.",
            f"Give one of them: {choices}. Of a run's steps, --step picks one.",
        )
    if not found:
        raise (SourceError if top.entries else IncompleteError)(
            f"{url} holds no checkpoint in a known format. "
            f"It has: {some(top.entries) or 'nothing'}."
        )
    return found[0]


def _find_all(folder: Folder, depth: int) -> Iterator[tuple[Source, Folder]]:
    source = detect(folder)
    if source and not source.is_loose:
        yield source, folder
        return
    for each in sources().values():
        if each.latest and (latest := each.latest(folder)):
            yield each, latest
            return
    inner = [
        found
        for child in (folder.subfolders() if depth else ())
        if not _holds_no_model(child)
        for found in _find_all(child, depth - 1)
    ]
    yield from inner
    # A loose file beside a sharded checkpoint is the trainer's own state, unless named as weights.
    is_sharded = any(not found.is_loose for found, _ in inner)
    if source and (not is_sharded or any(map(source.is_model_file, folder.names))):
        yield source, folder


def _holds_no_model(folder: Folder) -> bool:
    return is_training_state(urls.name(folder.url)) or any(
        source.holds_no_model(folder) for source in sources().values()
    )


def outer_folder(url: str) -> str:
    """The folder that users call the checkpoint, given the folder that holds its files."""
    return urls.parent(url) if is_inner_folder(urls.name(url)) else url


def folders_around(checkpoint: Checkpoint, given: str, inputs: Inputs) -> list[Folder]:
    """The checkpoint's own folders, and those above it up to the folder that was `given`."""
    url = checkpoint.url
    found = [url, urls.join(url, "huggingface"), outer_folder(url)]
    while found[-1].startswith(urls.join(given, "")) and found[-1] != given:
        found.append(urls.parent(found[-1]))
    found += checkpoint.side_folders
    folders = (Folder(each, inputs) for each in dict.fromkeys(found) if inputs.allows(each))
    return [f for f in folders if urls.contains(given, f.url) or _may_list(f, checkpoint)]


def _may_list(folder: Folder, checkpoint: Checkpoint) -> bool:
    """A job may have rights on exactly its checkpoint's prefix."""
    try:
        return folder.entries is not None
    except AccessDenied:
        checkpoint.report.note(f"No right to look for side files in {folder.url}")
        return False


def is_weight_file(name: str) -> bool:
    return any(source.weight_files.fullmatch(name) for source in sources().values())


def is_inner_folder(name: str) -> bool:
    return any(source.inner_folders.fullmatch(name) for source in sources().values())


def _is_model_file(name: str) -> bool:
    return any(source.is_model_file(name) for source in sources().values())
