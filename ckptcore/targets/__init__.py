"""Target formats. Each is a module with a `TARGET`, entered in `job/targets.py`."""

from importlib import import_module

from ckptcore.job.options import Options
from ckptcore.targets.target import Target


def target_of(options: Options) -> Target:
    target: Target = import_module(f"{__name__}.{options.to}").TARGET
    return target
