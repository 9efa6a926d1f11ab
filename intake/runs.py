"""Which training run a path belongs to, and which of its steps it is."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeVar

from ckptcore.checkpoint.names import natural_key
from ckptcore.errors import redact
from ckptcore.formats import detection
from ckptcore.formats.steps import HOLDERS, step_of
from ckptcore.storage import urls


class _HasSource(Protocol):
    @property
    def source(self) -> str: ...


T = TypeVar("T", bound=_HasSource)

UNNUMBERED = (*HOLDERS, "last", "latest", "best", "final")  # what else a run saves into
# Stricter than `--step`, which is told where the run is: `sft-from-step500`, `step1_sft` or a job's
# number may well be a run of its own.
_STEP = re.compile(
    r"(model[-_])?((global[-_]?)?step|checkpoint|ckpt|iter|epoch)[-_=]?[0-9]+"
    r"([-_](step[-_]?|v)[0-9]+|-\w+=-?[0-9.]+)*(\.[a-z]+)?"
)
_LEVELS = 3  # as in global_step_20/actor/dist_ckpt


class Position(NamedTuple):
    run: str  # its folder
    step: str | None  # the folder or file with the step's number in its name


def is_step(url: str) -> bool:
    name = urls.name(url)
    return bool(_STEP.fullmatch(name)) or (
        name.isdecimal() and urls.name(urls.parent(url)) in HOLDERS
    )


def position(url: str, root: str = "") -> Position:
    """Of a checkpoint or an export. The run is `root` at the highest."""
    below = folders_between(root, url)
    step = _step_among(below[-_LEVELS:])
    run = urls.parent(step or detection.outer_folder(url))
    if urls.name(run) in HOLDERS:
        run = urls.parent(run)
    return Position(run if run in below else root, step)


def _step_among(folders: list[str]) -> str | None:
    """The innermost: a folder that holds other steps, or a `final`, is a run whatever its name."""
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
    return step_of(urls.name(step))


def folders_between(root: str, url: str) -> list[str]:
    """From the one below `root` down to `url` itself."""
    parts = url.split("/")
    paths = ("/".join(parts[: end + 1]) for end in range(len(parts)))
    return [path for path in paths if len(path) > len(root.rstrip("/"))]


def title(url: object, root: str = "") -> str:
    """A short name that tells the run, such as `run-7/step-5000`."""
    path = redact(str(url)).rstrip("/")
    above = root if root and path.startswith(f"{root}/") else urls.parent(position(path).run)
    return path.removeprefix(f"{above}/").lstrip("/")[-100:]


def by_age(items: Iterable[T], root: str, saved_at: Callable[[T], float]) -> list[list[T]]:
    """One run's checkpoints, newest first. Those of one step, such as an actor's and a critic's,
    are together. One without a number comes first only if it was saved after the last step.
    """
    steps: dict[str, list[T]] = {}
    others: dict[str, list[T]] = {}
    for item in items:
        step = position(item.source, root).step
        (steps if step else others).setdefault(step or item.source, []).append(item)

    def saved(age: list[T]) -> float:
        return max(map(saved_at, age))

    numbered, rest = _newest_first(steps, saved), _newest_first(others, saved)
    later = [age for age in rest if not numbered or saved(age) >= saved(numbered[0])]
    return [*later, *numbered, *(age for age in rest if age not in later)]


def _newest_first(ages: dict[str, list[T]], saved: Callable[[list[T]], float]) -> list[list[T]]:
    """By their numbers if the names differ in nothing else, and otherwise by time."""
    if len({re.sub("[0-9]+", "0", name) for name in ages}) == 1:
        return [ages[name] for name in sorted(ages, key=natural_key, reverse=True)]
    return sorted(ages.values(), key=saved, reverse=True)
