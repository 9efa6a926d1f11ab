"""Finds a model's config.json, and decides whether a run's folder belongs to that model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptcore.containers.documents import read_json
from ckptcore.formats.assets.kinds import CONFIG, is_shared
from ckptcore.formats.assets.listing import files_of_kind
from ckptcore.models.config.validity import check_structure
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder, Inputs

_MODEL_KEYS = {"model_type", "architectures", "hidden_size", "tie_word_embeddings", "_class_name"}


class FoundConfig(NamedTuple):
    config: dict[str, Any]
    entry: Entry

    @property
    def url(self) -> str:
        return self.entry.url


def find_config(folders: Sequence[Folder]) -> FoundConfig | None:
    """The first config.json in `folders` that is a model's."""
    for folder in folders:
        if config := _model_config(folder):
            return FoundConfig(config, folder.file("config.json"))
    return None


def shared_by_run(url: str | None, nearer: Sequence[Folder], inputs: Inputs) -> list[Folder]:
    """The run's folder with only the files that its steps share, or no folder.

    The run's folder is passed over if its config and that of a `nearer` folder are of two models.
    """
    if url is None or any(folder.url == url for folder in nearer):
        return []
    run = Folder(url, inputs)
    run.entries = {name: entry for name, entry in run.entries.items() if is_shared(name)}
    if own := next(filter(None, map(_model_config, nearer)), None):
        # A config that is only compared must not change the job's fingerprint.
        runs = _model_config(Folder(url, Inputs(inputs.roots))) or own
        if any(own.get(key) != runs.get(key) for key in ("model_type", "vocab_size")):
            return []
    return [run]


def _model_config(folder: Folder) -> dict[str, Any] | None:
    """The folder's config.json, unless that file holds a trainer's own settings."""
    if not files_of_kind(CONFIG, folder):
        return None
    config = read_json(entry := folder.file("config.json"))
    if not config.keys() & _MODEL_KEYS:
        return None
    check_structure(config, entry.url)
    return config
