"""Takes paths and URLs out of a manifest that strangers will read."""

from typing import Any

from ckptcore.containers.manifest import Manifest
from ckptcore.job.paths import split_weight
from ckptcore.storage import hub_urls

PRIVATE = "(private)"


def public_manifest(staged: Manifest) -> Manifest:
    public: Any = {key: public_value(value) for key, value in staged.items() if key != "files"}
    public["commits"] = staged.get("commits", {})
    return public | {"is_public": True, "files": staged["files"]}  # type: ignore[no-any-return]


def public_value(value: Any) -> Any:
    """A job's paths are absolute, so each has a slash. A text with one stays only as a Hub URL."""
    if isinstance(value, dict):
        return {key: public_value(item) for key, item in value.items() if not _is_path(key)}
    if isinstance(value, list):
        return list(map(public_value, value))
    if isinstance(value, str) and "/" in value and not _is_on_hub(value):
        return PRIVATE
    return value


def _is_path(key: str) -> bool:
    """A slash alone does not make a key a path, since a metric may be called `eval/loss`."""
    return key.startswith(("/", "~")) or "://" in key or " /" in key


def _is_on_hub(text: str) -> bool:
    try:
        return " " not in text and hub_urls.parse(split_weight(text)[0]) is not None
    except ValueError:
        return False
