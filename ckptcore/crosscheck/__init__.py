"""The verification level `source`. It uses torch's loaders, and none of the engine's reading."""

from ckptcore.crosscheck.source import compare_with_source
from ckptcore.formats.torch_loading import local_copy

__all__ = ["compare_with_source", "local_copy"]
