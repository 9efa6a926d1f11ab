"""Finds the schemes that `job/schemes.py` registers."""

from functools import cache
from importlib import import_module

from ckptcore.job.schemes import RECIPES, SCHEMES
from ckptcore.quantization.scheme import Recipe, Scheme


@cache
def schemes() -> dict[str, Scheme]:
    """Each scheme, under its `quant_method`."""
    return {scheme.method: scheme for scheme in map(_scheme_in, SCHEMES)}


def recipes() -> dict[str, Recipe]:
    """Each recipe, under its value of `--quantize`."""
    return {name: _scheme_in(module).recipes[name] for name, module in RECIPES.items()}


def _scheme_in(module: str) -> Scheme:
    scheme: Scheme = import_module(f"{__package__}.{module}").SCHEME
    return scheme
