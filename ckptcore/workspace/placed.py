"""Records which files at an object store's destination were written by ckptflow.

Weights go straight to their final names there, where anybody may overwrite them. So a name proves
nothing, and each file has a note in the workspace. Before the file appears, the note records the
file's content. After the file has appeared, the note records the file's identity.
"""

import json
from contextlib import suppress
from typing import NamedTuple, TypedDict

from ckptcore.containers.manifest import FileRecord
from ckptcore.errors import SourceError, StorageError
from ckptcore.storage import background, read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.tensors.checksums import Blob, check_rest


def identity(entry: Entry) -> str:
    """Identify one upload of a file. The time tells it from another upload of the same bytes."""
    return f"{entry.size} {entry.stamp} {int(entry.modified)}"


class Note(TypedDict, total=False):
    file: str
    upload: str | None  # the id of an unfinished upload
    content: tuple[int, str]  # size and CRC
    identity: str


class PlacedFiles(NamedTuple):
    workspace: str
    dest: str

    @property
    def folder(self) -> str:
        return urls.join(self.workspace, "placed")

    def note_upload(self, file: str, upload: str | None) -> None:
        """Record the id of a multipart upload, so that a later run can abort the upload."""
        if upload:
            self._write(self._read(self._url(file)) | {"file": file, "upload": upload})

    def note_content(self, file: str, record: FileRecord) -> None:
        """Record a file just before it appears. Raise if somebody else's file has the name."""
        note, url = self._read(self._url(file)), urls.join(self.dest, file)
        if (entry := store(url).stat(url)) and not _is_noted_file(note, entry):
            raise StorageError(
                f"{url} has appeared during this run, and is not ours.",
                "Move it away, or choose another destination.",
            )
        self._write(note | {"file": file, "content": (record["size"], record["crc32"])})

    def note_identity(self, file: str) -> None:
        """Record a file just after it has appeared."""
        url = urls.join(self.dest, file)
        if (entry := store(url).stat(url)) is None:
            raise FileNotFoundError(f"{url} has vanished")
        self._write({"file": file, "identity": identity(entry)})

    def files(self) -> set[str]:
        """List the files at the destination that still are what this workspace put there."""

        def own(note: Note) -> str | None:
            entry = store(self.dest).stat(urls.join(self.dest, note["file"]))
            return note["file"] if entry and _is_noted_file(note, entry) else None

        return set(filter(None, background.each(own, self._notes())))

    def uploads(self) -> list[tuple[str, str]]:
        """List the URL and the id of each upload that may be unfinished."""
        begun = ((note["file"], note.get("upload")) for note in self._notes())
        return [(urls.join(self.dest, file), upload) for file, upload in begun if upload]

    def _notes(self) -> list[Note]:
        found = [entry.url for entry in store(self.folder).entries(self.folder).values()]
        notes = background.each(self._read, found)
        return [note for note in notes if urls.stays_inside(note.get("file", ""))]

    def _url(self, file: str) -> str:
        return urls.join(self.folder, file.replace("/", "%"))

    def _read(self, url: str) -> Note:
        with suppress(FileNotFoundError, ValueError):
            note: Note = json.loads(read_bytes(url) or b"")
            return note
        return {}

    def _write(self, note: Note) -> None:
        store(self.folder).write_bytes(self._url(note["file"]), json.dumps(note).encode())


def _is_noted_file(note: Note, entry: Entry) -> bool:
    """Whether `entry` is the noted file. The file is read only if the note lacks its identity."""
    if note.get("identity") == identity(entry):
        return True
    if "content" not in note or note["content"][0] != entry.size:
        return False
    blob = Blob(entry.url, 0, entry.size, int(note["content"][1], 16))
    try:
        check_rest(store(entry.url).open(entry.url), blob)
    except SourceError:
        return False
    return True
