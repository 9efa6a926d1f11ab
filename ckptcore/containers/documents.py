"""Reads JSON, YAML and TOML files, in any encoding that editors use."""

import codecs
import json
import tomllib
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from ckptcore.errors import Invalid, OptionError, SourceError, remedy_of
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Inputs
from ckptcore.util.sizes import MiB, format_size

T = TypeVar("T")

MAX_JSON = 100 * MiB  # the index of a 1T-parameter mixture of experts is 13 MB
MAX_TYPED = MiB  # YAML and TOML parse slowly, and people type them
MAX_ITEMS = 1_000_000  # with YAML's aliases written out
_AS_UTF8 = "Save the file as UTF-8."
_BLANK = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16


def read_json(entry: Entry) -> dict[str, Any]:
    """Read a JSON object that is part of a checkpoint."""
    return _read_own(entry, "json", dict)


def read_json_list(entry: Entry) -> list[Any]:
    return _read_own(entry, "json", list)


def read_yaml(entry: Entry) -> dict[str, Any]:
    """Read a YAML file that is part of a checkpoint. Its scalars stay text."""
    return _read_own(entry, "yaml", dict)


def _read_own(entry: Entry, kind: str, top: type[T]) -> T:
    try:
        return _read(entry, kind, top)
    except ValueError as error:
        raise SourceError(f"{entry.url} cannot be read: {error}.", remedy_of(error)) from error


def read_typed(url: str, inputs: Inputs) -> dict[str, Any]:
    """Read a file that an option names. It is JSON or TOML by its extension, and else YAML."""
    entry = inputs.stat(urls.normalize(url))
    if entry is None or entry.is_folder:
        raise OptionError(f"{url} is no file.")
    try:
        return _read(inputs.use(entry), entry.url.rpartition(".")[2].lower(), dict)
    except ValueError as error:
        raise OptionError(f"{url} cannot be read: {error}.", remedy_of(error)) from error


def dump_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Make a dict, but refuse a key that has two values. Parsers would keep the last value."""
    listed = list(pairs)
    result = dict(listed)
    if len(result) < len(listed):
        counts = Counter(key for key, _ in listed)
        for key, value in listed:
            if counts[key] > 1 and value != result[key]:
                raise ValueError(f"the key {key!r} is there twice, with different values")
    return result


def _read(entry: Entry, kind: str, top: type[T]) -> T:
    limit = MAX_JSON if kind == "json" else MAX_TYPED
    if entry.size > limit:
        raise ValueError(f"it is {format_size(entry.size)}, past the limit of {format_size(limit)}")
    data = store(entry.url).open(entry.url).read(0, entry.size)
    if not data.strip(_BLANK):
        raise ValueError("it is empty")
    try:
        if kind == "json":
            value = json.loads(data, object_pairs_hook=unique)
        elif kind == "toml":
            value = tomllib.loads(data.decode(json.detect_encoding(data)))
        else:
            value = _parse_yaml(data)
    except UnicodeDecodeError as error:
        raise Invalid(f"byte {error.start} is not UTF-8", _AS_UTF8) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is no valid JSON, which has no comments or last commas: {error}"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, top):
        raise ValueError(
            f"it must hold {'a list' if top is list else 'keys with values'} at the top"
        )
    return value


def _parse_yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            keys = [(k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)]
            unique((key, repr(getattr(value, "value", ""))) for key, value in keys)
            return super().construct_mapping(node, deep)

    # YAML would turn a folder `2026-01-31` into a date, `0500` into 320 and `no` into False.
    # Scalars stay text, and each option's field decides the type of its value.
    Loader.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in Loader.yaml_implicit_resolvers.items()
    }
    try:
        loader = Loader(data)
        root = loader.get_single_node()
        _refuse_alias_bomb(root)
        return {} if root is None else loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise Invalid(f"byte {error.position} is not text", _AS_UTF8) from None
    except yaml.YAMLError as error:
        remedy = "A value that begins with * needs quotes." if "alias" in str(error) else ""
        raise Invalid(" ".join(str(error).split()), remedy) from None


def _refuse_alias_bomb(root: Any) -> None:
    pending, seen = [root], 0
    while pending:
        item = pending.pop()
        inside = item if isinstance(item, tuple) else getattr(item, "value", None)
        if isinstance(inside, list | tuple):
            pending.extend(inside)
            seen += len(inside)
        if seen > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS:,} items")
