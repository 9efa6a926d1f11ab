"""Takes out of an export's configs the paths that libraries record there as they save."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptcore.containers.documents import dump_json
from ckptcore.formats.assets.kinds import TOKENIZER_CONFIG
from ckptcore.formats.export import Export
from ckptcore.storage import hub_urls, read_bytes

# No loader needs these. The last ones are of older tokenizers.
_RECORDED = ("_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file")
_BASE = "base_model_name_or_path"


def public_export(export: Export) -> Export:
    files = dict(export.side_files)
    if file := files.get(TOKENIZER_CONFIG):
        # The check has judged a file that does not parse.
        with suppress(ValueError, AttributeError):
            before = json.loads(file if isinstance(file, bytes) else read_bytes(file.url) or b"")
            if (after := _without_paths(before)) != before:
                files[TOKENIZER_CONFIG] = dump_json(after)
    adapter = export.adapter_config
    if adapter and _is_path(adapter.get(_BASE)):
        export.report.warn(
            "The adapter names its base by a private path, which is left out.",
            f"If the base is on the Hub, put its id into {_BASE} in adapter_config.json.",
        )
        adapter = adapter | {_BASE: None}
    config = _without_paths(export.config)
    return replace(export, config=config, side_files=files, adapter_config=adapter)


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in _RECORDED and _is_path(value))
    }


def _is_path(value: Any) -> bool:
    """A Hub id, such as `org/name`, is no path."""
    return isinstance(value, str) and "/" in value and not hub_urls.parse_id(value)
