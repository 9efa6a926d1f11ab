"""A view of storage that lists each folder once, so that a sweep's cost is linear."""

import os
import re
from dataclasses import dataclass
from functools import cache

from ckptcore.formats import detection
from ckptcore.formats.assets import is_shared
from ckptcore.formats.hf.index import USUAL_FILES
from ckptcore.formats.source import Source
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs
from ckptflow.intake.runs import UNNUMBERED, is_step

RUN_FILES = ("ckptflow.yaml", "ckptflow.yml")
_LOGS = re.compile(r".*(\.(log|out|err|jsonl|csv)|tfevents.*)")  # they may grow for ever


class Listings:
    """Answers questions about folders from one listing of each. To look again, make a new one."""

    def __init__(self) -> None:
        self._folders: dict[str, Folder] = {}
        self._inputs = Inputs()
        # Every step of a run asks these about the run's folder, which has an entry for each step.
        self.format_of = cache(self._format_of)
        self.final_model = cache(self._final_model)
        self.shared_files = cache(self._shared_files)
        self.run_files = cache(self._run_files)
        self.checkpoint_files = cache(self._checkpoint_files)

    def folder(self, url: str) -> Folder:
        if url not in self._folders:
            self._folders[url] = _ListedFolder(url, self._inputs, None, self)
        return self._folders[url]

    def file(self, folder: str, name: str) -> Entry | None:
        entry = self.folder(folder).entries.get(name)
        return entry if entry and not entry.is_folder else None

    def steps_in(self, url: str) -> list[str]:
        """Name the folders that a trainer has saved checkpoints in, if `url` is a run."""
        return [
            name
            for name, entry in self.folder(url).entries.items()
            if entry.is_folder
            and (is_step(entry.url) or name in UNNUMBERED)
            and not detection.is_inner_folder(name)
        ]

    def saved_at(self, url: str) -> float:
        """Return when a checkpoint was last written, or 0 if it is gone or cannot be read."""
        try:
            return max((file.modified for file in self.checkpoint_files(url)), default=0)
        except PermissionError:  # the checkpoint's export reports that
            return 0

    def _format_of(self, url: str) -> Source | None:
        return detection.detect(self.folder(url))

    def _final_model(self, url: str) -> str | None:
        """Return the source of the model that lies in a run's own folder, beside its steps."""
        source = self.format_of(url) if self.steps_in(url) else None
        if source is None or not source.is_loose:
            return url if source else None
        # The folder would stand for the steps too, so the source is a file. An index sorts last.
        usual = filter(USUAL_FILES.fullmatch, self.folder(url).names)
        names = list(filter(detection.is_weight_file, usual))
        return urls.join(url, max(names)) if names else None

    def _shared_files(self, url: str) -> list[Entry]:
        """List the config, tokenizer and the like that a folder has for the steps below it."""
        entries = self.folder(url).entries
        return [entry for name, entry in entries.items() if not entry.is_folder and is_shared(name)]

    def _run_files(self, url: str) -> list[Entry]:
        """List a folder's files of options. The folder itself may be large, or refuse a listing."""
        if url in self._folders and "entries" in vars(self._folders[url]):
            return list(filter(None, (self.file(url, name) for name in RUN_FILES)))
        return list(filter(None, (store(url).stat(urls.join(url, name)) for name in RUN_FILES)))

    def _checkpoint_files(self, url: str, depth: int = detection.MAX_DEPTH) -> list[Entry]:
        """List the files that may belong to the checkpoint at `url`, which may be one file."""
        if not (entries := self.folder(url).entries):
            entry = store(url).stat(url)
            return [entry] if entry and not entry.is_folder else []
        steps, files = set(self.steps_in(url) if self.final_model(url) else ()), []
        for name, entry in entries.items():
            if not entry.is_folder:
                files += [] if _LOGS.fullmatch(name) else [entry]
            elif depth and name not in steps and name[0] != "." and not is_link(entry.url):
                files += self.checkpoint_files(entry.url, depth - 1)
        return sorted(files)


@dataclass
class _ListedFolder(Folder):
    """A folder whose neighbours come from the same listings, also when a format looks at them."""

    listings: Listings | None = None

    def at(self, url: str) -> Folder:
        assert self.listings
        return self.listings.folder(url)


def is_link(url: str) -> bool:
    return urls.is_local(url) and os.path.islink(url)
