"""A job's access to its inputs. It lists a folder once, obeys `--within`, and records files."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from ckptcore.errors import AccessDenied, IncompleteError, SourceError, some
from ckptcore.storage import background, store, urls
from ckptcore.storage.base import Entry

T = TypeVar("T")

_COPY_AGAIN = "Let the save finish, or copy the checkpoint again from all nodes."


@dataclass
class Inputs:
    """The files that a job has opened. The job's fingerprint is made from these files.

    Attributes:
        roots: The folders of `--within`. If there are any, nothing outside them may be read.
        used: The opened files, by URL.
        elsewhere: Files that lie in another place, by the URL under which each should appear.
    """

    roots: tuple[str, ...] = ()
    used: dict[str, Entry] = field(default_factory=dict)
    elsewhere: dict[str, Entry] = field(default_factory=dict)

    def allows(self, url: str) -> bool:
        return not self.roots or any(urls.contains(root, url) for root in self.roots)

    def check(self, url: str) -> None:
        if not self.allows(url):
            raise SourceError(f"{url} leads outside {some(self.roots)}, so it is not read.")

    def stat(self, url: str) -> Entry | None:
        self.check(url)
        return self.elsewhere.get(url) or store(url).stat(url)

    def find(self, url: str) -> Entry | None:
        """Look for a file or folder beside a checkpoint, where the job may have no right to."""
        with suppress(AccessDenied):
            return self.stat(url) if self.allows(url) else None
        return None

    def use(self, entry: Entry) -> Entry:
        if entry.url not in self.used:
            self.check(entry.url)
            self.used[entry.url] = entry
        return entry


@dataclass
class Folder:
    url: str
    inputs: Inputs
    focus: str | None = None  # the file that the user named, if the user named no folder

    @cached_property
    def entries(self) -> dict[str, Entry]:
        self.inputs.check(self.url)
        others = self.inputs.elsewhere.items()
        added = {urls.name(url): entry for url, entry in others if urls.parent(url) == self.url}
        return store(self.url).entries(self.url) | added

    @cached_property
    def names(self) -> list[str]:
        """The files, without the `._name` shadows that macOS leaves in archives."""
        return [n for n, e in self.entries.items() if not e.is_folder and not n.startswith("._")]

    @cached_property
    def dangling(self) -> list[str]:
        """The names of the broken symlinks, which `entries` leaves out."""
        listed = os.listdir(self.url) if urls.is_local(self.url) and os.path.isdir(self.url) else ()
        return [
            n for n in listed if n not in self.entries and os.path.islink(urls.join(self.url, n))
        ]

    @property
    def given(self) -> list[str]:
        """The file that the user named, or else all files of the folder."""
        return [self.focus] if self.focus else self.names

    def matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for name in self.names if (match := pattern.fullmatch(name))]

    def at(self, url: str) -> "Folder":
        return Folder(url, self.inputs)

    def subfolders(self) -> list["Folder"]:
        return [
            self.at(entry.url)
            for name, entry in self.entries.items()
            if entry.is_folder and not name.startswith(".") and self.inputs.allows(entry.url)
        ]

    def file(self, name: str) -> Entry:
        """Find and record the file `name`. A name that leads out of this folder is refused."""
        entry = self.entries.get(name)
        if entry is None and not urls.stays_inside(name):
            raise SourceError(
                f"The metadata in {self.url} names the file {name!r}, which is outside the "
                "checkpoint's folder. It is not read."
            )
        if entry is None and "/" in name:
            entry = self.inputs.stat(urls.join(self.url, name.removeprefix("./")))
        if entry is None or entry.is_folder:
            raise IncompleteError(f"{urls.join(self.url, name)} is missing.", _COPY_AGAIN)
        return self.inputs.use(entry)

    def each(self, read: Callable[[Entry], T], names: Iterable[str]) -> list[T]:
        """Call `read` on each named file. On a remote store, several calls run at once."""
        entries = [self.file(name) for name in names]
        if urls.is_local(self.url):
            return [read(entry) for entry in entries]
        return background.each(read, entries, at_once=16)

    def require_ranks(self, found: Iterable[int], count: int, pattern: str) -> None:
        """Refuse unless ranks 0 to `count` - 1 all have the file that `pattern` formats."""
        present = set(found)
        if count > len(present) + 2**20:
            raise SourceError(f"{self.url} claims {count} ranks, which cannot be.")
        if missing := [rank for rank in range(count) if rank not in present]:
            raise IncompleteError(
                f"{self.url} is missing rank {some(missing, 32)} of {count}: "
                f"{some(map(pattern.format, missing), 4)}.",
                _COPY_AGAIN,
            )
