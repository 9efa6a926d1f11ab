"""ckptcore's messages advise flags. Whoever sends an event has options instead."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptcore.job.options import Options

_VALUE = (
    r"model|all|stored|published|live|hf|dcp|meta|peft|megatron|first|source|latest|[bf][fp]\d\d"
)
_FLAG = re.compile(
    rf"(?<![^\s(`])`?--([a-z][a-z-]*)(?: ({_VALUE}|[\w.]+=(?:\.\.\.|\w+))(?![\w-]))?`?"
)
_WHERE = " Options go in the event's `options`, or in ckptflow.yaml in the run's folder."
_PHRASES = {
    "Choose another destination, or pass --overwrite.": "Send the event with another `name`, or "
    "delete that folder. `serve --refresh` replaces an export whose own source has changed.",
    "Choose another destination.": "Send the event with another `name`.",
    "--overwrite corrects it": "delete it to have it exported again",
    "which --overwrite would delete": "which replacing it would delete",
    "Beside --memory": "Beside the site's `memory`",
    "run the same command again": "send the event again",
}
_has_flags = ContextVar("has_flags", default=True)


@contextmanager
def without_flags() -> Iterator[None]:
    token = _has_flags.set(False)
    try:
        yield
    finally:
        _has_flags.reset(token)


def worded(message: str) -> str:
    """`message` for those who have started this run."""
    if _has_flags.get():
        return message
    for flags, options in _PHRASES.items():
        message = message.replace(flags, options)
    reworded = _FLAG.sub(_as_option, message)
    return reworded + _WHERE if reworded != message and message.endswith(".") else reworded


def _as_option(flag: re.Match[str]) -> str:
    name = Options.key(flag[1])
    if name not in Options.model_fields:
        return flag[0]
    return f"`{name}: {flag[2]}`" if flag[2] else f"`{name}`"
