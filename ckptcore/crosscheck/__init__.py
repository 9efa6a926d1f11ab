"""The deeper verification levels. They use torch's loaders, and none of the engine's reading."""

from ckptcore.crosscheck.model import run_model
from ckptcore.crosscheck.source import compare_with_source
from ckptcore.formats.torch_loading import local_copy

__all__ = ["compare_with_source", "local_copy", "run_model"]
