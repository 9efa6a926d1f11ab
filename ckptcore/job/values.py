"""Reads the values of options as users type them, in flags and in job files."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ckptcore.errors import OptionError
from ckptcore.util.sizes import parse_size

SLURM_JOBS = 8

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
    **dict.fromkeys(("fp32", "float32", "f32", "float"), "fp32"),
}


def as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_dtype(value: Any) -> Any:
    name = as_word(str(value)).removeprefix("torch.")
    if value is not None and name not in _DTYPES:
        raise ValueError(f"{value!r} is none of bf16, fp16 and fp32")
    return _DTYPES.get(name)


def as_step(value: Any) -> Any:
    if value is not None and not re.fullmatch("latest|best|[0-9]{1,18}", as_word(str(value))):
        raise ValueError(f"{value!r} is none of latest, best and a step's number")
    return value if value is None else as_word(str(value))


def _size(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a size such as 5GB")
    return parse_size(value) if isinstance(value, str) else value


def _url(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("give a path or URL")
    return value


def as_command(value: Any) -> Any:
    """A job file may give it as a list of words."""
    value = shlex.join(map(str, value)) if isinstance(value, list | tuple) else value
    if isinstance(value, str) and (not shlex.split(value) or "\0" in value):
        raise ValueError("give a command")
    return value


def as_several(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else () if value is None else value


def as_renames(value: Any) -> Any:
    return (
        [f"{k}={v or ''}" for k, v in value.items()]
        if isinstance(value, dict)
        else as_several(value)
    )


def split_rename(text: str) -> tuple[re.Pattern[str], str]:
    pattern, equals, new = text.rpartition("=")  # the last one: `(?=...)` may be in the pattern
    if not equals:
        raise ValueError(f"{text!r} must be REGEX=NEW")
    try:
        compiled = re.compile(pattern)
        compiled.sub(new, "")
    except (re.error, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is no valid REGEX=NEW: {error}") from None
    return compiled, new


def passing(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        check(text)
        return text

    return AfterValidator(validate)


Url = Annotated[str, BeforeValidator(_url)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Texts = Annotated[tuple[str, ...], BeforeValidator(as_several)]
Urls = Annotated[tuple[Url, ...], BeforeValidator(as_several)]


def slurm_job_limit(dask: str | None) -> int | None:
    """The most jobs that `--dask slurm:N` may start. None for a scheduler's address."""
    word, colon, count = (dask or "").strip().lower().partition(":")
    if word != "slurm":
        return None
    if colon and not re.fullmatch("[1-9][0-9]{0,3}", count):
        raise OptionError(f"--dask {dask} has no number of jobs.", "Write slurm, or slurm:16.")
    return int(count) if colon else SLURM_JOBS
