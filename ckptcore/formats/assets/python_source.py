"""Reads from Python source which other files the source needs. The source is never run."""

import ast
import re
import warnings

from ckptcore.containers.documents import MAX_TYPED
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry

# transformers searches the text too, so it also wants an import that is optional or never reached.
_IMPORT = re.compile(r"^[ \t]*(?:from\s+\.(\S+)\s+import|import\s+\.(\S+)\s*$)", re.MULTILINE)


def read_source(entry: Entry) -> str:
    return (read_bytes(entry.url, MAX_TYPED) or b"").decode("utf-8-sig", errors="replace")


def imported_files(source: str) -> list[str]:
    """The files that transformers' loader fetches for the relative imports in `source`."""
    return list(dict.fromkeys(f"{found[1] or found[2]}.py" for found in _IMPORT.finditer(source)))


def vocabulary_files(source: str) -> set[str]:
    """The file names that `source` assigns to a tokenizer's `vocab_files_names`."""
    assigned = _assignments(source)
    pending = [name for name in assigned if name.lower() == "vocab_files_names"]
    files: set[str] = set()
    while pending:
        for value in assigned.pop(pending.pop(), ()):
            parts = value.values if isinstance(value, ast.Dict) else [value]
            for node in (node for part in parts for node in ast.walk(part)):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    files.add(node.value)
                elif isinstance(node, ast.Name):
                    pending.append(node.id)
    return files


def _assignments(source: str) -> dict[str, list[ast.expr]]:
    """The values that a module and its classes assign to each name. Empty if it does not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    inner = [line for each in module.body if isinstance(each, ast.ClassDef) for line in each.body]
    assigned: dict[str, list[ast.expr]] = {}
    for line in module.body + inner:
        match line:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                assigned.setdefault(name, []).append(value)
    return assigned
