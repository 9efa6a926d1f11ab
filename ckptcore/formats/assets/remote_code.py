"""Finds the Python files that a config names, and the files that those need in turn.

A config names a class as `module.Class`, or as `org/name--module.Class` if the class lies in
another repository.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptcore.containers import manifest
from ckptcore.formats.assets.listing import refuse_dangling, refuse_hollow
from ckptcore.formats.assets.python_source import imported_files, read_source, vocabulary_files
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* [0-9]+\r?\n")


@dataclass
class Code:
    """The files of some classes, by name, and the names of the files that were found nowhere."""

    files: dict[str, Entry] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


def references_in(value: object) -> list[str]:
    """The classes in one value of an `auto_map`. A tokenizer has a slow class and a fast class."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is str]


def class_in(reference: str) -> str:
    return reference.rpartition(".")[2]


def places_from(config: Entry | bytes | None, folders: Sequence[Folder]) -> list[Folder]:
    """Where a config's code is looked for: beside the config, and then in `folders` in order."""
    if not (isinstance(config, Entry) and folders):
        return list(folders)
    home = urls.parent(config.url)
    # The folders are listed anew, since a run's folder shows only the files that are known by name.
    return [folders[0].at(url) for url in dict.fromkeys([home, *(f.url for f in folders)])]


def find_code(references: Iterable[str], places: Sequence[Folder]) -> Code:
    """The modules of these classes, with all that they import relatively."""
    code = Code()
    pending = [f"{each.rpartition('.')[0]}.py" for each in references if "--" not in each]
    while pending:
        if (name := pending.pop(0)) in (*code.files, *code.missing):
            continue
        if entry := _find_file(name, places):
            code.files[name] = entry
            pending += imported_files(read_source(entry))
        else:
            code.missing.append(name)
    return code


def find_vocabulary(code: Mapping[str, Entry], places: Sequence[Folder]) -> dict[str, Entry]:
    """The vocabulary files of a custom tokenizer that has this code.

    The code may lie in another repository, so tiktoken's files are also known by their content.
    """
    names = {name for entry in code.values() for name in vocabulary_files(read_source(entry))}
    names |= {name for name in places[0].names if _is_tiktoken(name, places[0].entries[name])}
    names -= {"config.json", manifest.NAME}  # which the export writes itself
    return {name: entry for name in sorted(names) if (entry := _find_file(name, places))}


def _is_tiktoken(name: str, entry: Entry) -> bool:
    if not (name.endswith(".tiktoken") and entry.size):
        return False
    return bool(_TIKTOKEN_LINE.match(store(entry.url).open(entry.url).read(0, min(entry.size, 99))))


def _find_file(name: str, places: Sequence[Folder]) -> Entry | None:
    for folder in places:
        refuse_dangling(folder, name.__eq__)
        if name in folder.names and not name.startswith("."):
            refuse_hollow({name: (entry := folder.file(name))})
            return entry
    return None
