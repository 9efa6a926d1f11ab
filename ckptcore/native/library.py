"""Loads the widest build of the core that the CPU can run, and calls its functions."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any

from numpy.typing import NDArray

from ckptcore.native.builds import FOLDER, file_names

_REFUSED = -1


@cache
def runnable_builds() -> list[str]:
    """The paths of the builds that this CPU can run, the widest last."""
    paths = [FOLDER / name for name in file_names()]
    if not paths[0].exists():
        raise ImportError(
            f"ckptflow's compiled core is not built for the sources in {FOLDER}. Install the "
            "package again, with `pip install -e .` in a checkout."
        )
    return list(map(str, paths[: ctypes.CDLL(str(paths[0])).cpu_level() + 1]))


@cache
def _function(name: str) -> Callable[..., int]:
    function = ctypes.CDLL(runnable_builds()[-1])[name]
    function.restype = c_int64
    return function


def call(name: str, *arguments: NDArray[Any] | int) -> int:
    """Call a function of `core.h`. An array must be contiguous, and is passed with its size."""
    values: list[c_int64 | c_void_p] = []
    for argument in arguments:
        if isinstance(argument, int):
            values.append(c_int64(argument))
        elif argument.flags.c_contiguous:
            values += c_void_p(argument.ctypes.data), c_int64(argument.nbytes)
        else:
            raise ValueError(f"{name} was given an array that is not contiguous")
    if (result := _function(name)(*values)) == _REFUSED:
        raise ValueError(f"the arguments of {name} do not fit its buffers")
    return result
