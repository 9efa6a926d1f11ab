"""The config, tokenizer and other side files that go with the weights.

A run's folder may hold secrets. So a file is carried only if a loader knows the file by its name,
or if a config names the file.
"""

from ckptcore.formats.assets.configs import FoundConfig, find_config, shared_by_run
from ckptcore.formats.assets.kinds import is_asset, is_license, is_shared
from ckptcore.formats.assets.layers import refuse_stale_layers
from ckptcore.formats.assets.search import find_side_files, left_behind

__all__ = [
    "FoundConfig",
    "find_config",
    "find_side_files",
    "is_asset",
    "is_license",
    "is_shared",
    "left_behind",
    "refuse_stale_layers",
    "shared_by_run",
]
