"""Which training run a path belongs to, and which of its steps it is."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

from ckptcore.checkpoint.names import natural_key
from ckptcore.errors import redact
from ckptcore.formats import detection
from ckptcore.formats.steps import HOLDERS, step_of
from ckptcore.storage import urls


class _Saved(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def saved_at(self) -> float: ...


T = TypeVar("T", bound=_Saved)

UNNUMBERED = (*HOLDERS, "last", "latest", "best", "final")  # what else a run saves into
# Stricter than `--step`, which is told where the run is: `sft-from-step500`, `step1_sft` or a job's
# number may well be a run of its own.
_STEP = re.compile(
    r"(model[-_])?((global[-_]?)?step|checkpoint|ckpt|iter|epoch)[-_=]?[0-9]+"
    r"([-_](step[-_]?|v)[0-9]+|-\w+=-?[0-9.]+)*(\.[a-z]+)?"
)
_LEVELS = 3  # as in global_step_20/actor/dist_ckpt


class Position(NamedTuple):
    run: str  # the run's folder
    step: str | None  # the folder or file with the step's number in its name


def is_step(url: str) -> bool:
    name = urls.name(url)
    return bool(_STEP.fullmatch(name)) or (
        name.isdecimal() and urls.name(urls.parent(url)) in HOLDERS
    )


@lru_cache(maxsize=2**16)
def position(url: str, root: str = "") -> Position:
    """Find the run and the step of a checkpoint or an export. No run lies above `root`."""
    below = folders_between(root, url)
    step = _step_among(below[-_LEVELS:])
    run = urls.parent(step or detection.outer_folder(url))
    if urls.name(run) in HOLDERS:
        run = urls.parent(run)
    return Position(run if run in below else root, step)


def step_number(url: str, root: str) -> int | None:
    step = position(url, root).step
    return _number(step) if step else None


def _step_among(folders: list[str]) -> str | None:
    """Find the innermost step. A folder that holds steps or a `final` is a run by any name."""
    step = None
    for folder in reversed(folders):
        name = urls.name(folder)
        if name.removesuffix("-model") in UNNUMBERED and name not in HOLDERS:
            break
        # DeepSpeed's global_step5 in Trainer's checkpoint-5 is one step.
        is_same = step and detection.outer_folder(step) == folder
        if is_step(folder) and (not step or (is_same and _number(folder) == _number(step))):
            step = folder
    return step


def _number(step: str) -> int | None:
    name = urls.name(step)
    if (number := step_of(name)) is None and (digits := re.search("[0-9]+", name)):
        return int(digits[0])  # as in epoch=3-loss=0.2.ckpt
    return number


def folders_between(root: str, url: str) -> list[str]:
    """List the folders from just below `root` down to `url` itself."""
    parts = url.split("/")
    paths = ("/".join(parts[: end + 1]) for end in range(len(parts)))
    return [path for path in paths if len(path) > len(root.rstrip("/"))]


def title(url: object, root: str = "") -> str:
    """Return a short name that tells the run, such as `run-7/step-5000`."""
    path = redact(str(url)).rstrip("/")
    above = root if root and path.startswith(f"{root}/") else urls.parent(position(path).run)
    return path.removeprefix(f"{above}/").lstrip("/")[-100:]


def group_by_age(items: Iterable[T], root: str) -> list[list[T]]:
    """Order one run's checkpoints or exports, newest first.

    Those of one step, such as an actor's and a critic's, form one group. One without a number
    comes first only if it was saved after the last step.
    """
    steps: dict[str, list[T]] = {}
    others: dict[str, list[T]] = {}
    for item in items:
        step = position(item.source, root).step
        (steps if step else others).setdefault(step or item.source, []).append(item)
    numbered, rest = _newest_first(steps), _newest_first(others)
    last_step = _saved_at(numbered[0]) if numbered else 0
    later = [group for group in rest if _saved_at(group) >= last_step]
    return [*later, *numbered, *(group for group in rest if _saved_at(group) < last_step)]


def _newest_first(groups: dict[str, list[T]]) -> list[list[T]]:
    """Order by the numbers in the names if those differ in nothing else, and otherwise by time."""
    if len({re.sub("[0-9]+", "0", name) for name in groups}) == 1:
        return [groups[name] for name in sorted(groups, key=natural_key, reverse=True)]
    return sorted(groups.values(), key=_saved_at, reverse=True)


def _saved_at(group: list[T]) -> float:
    return max(item.saved_at for item in group)
