"""Finds a training run's checkpoints by their steps, for `--step` and `--average-last`."""

import re

from ckptcore.containers.documents import read_json
from ckptcore.errors import IncompleteError, OptionError, SourceError, some
from ckptcore.formats.registry import sources
from ckptcore.formats.torch_save import source as torch_save
from ckptcore.job.options import Job
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder, Inputs

HOLDERS = ("checkpoint", "checkpoints")  # subfolders in which a run may keep its steps
PICKING = ("step", "average_last")  # the options that make the source a whole run

_STATE = "trainer_state.json"
_STEP = re.compile(
    r".*?(?<![a-z])step[-_=]?([0-9]+).*|(?:checkpoint|ckpt|iter|epoch)?[-_=]?([0-9]+)(?:\.\w+)?"
)
_NOT_A_STEP = re.compile(r"\..*|tmp.*|.*[-.](tmp|part)")


def with_steps_chosen(job: Job) -> Job:
    """The job with the chosen checkpoints in place of the run, which may go on saving."""
    if not (job.step or job.average_last):
        return job
    run = Folder(job.source, Inputs(job.within))
    steps = list_steps(run)
    last = _number(job.step or "latest", run, steps)
    if last not in steps:
        raise OptionError(f"{run.url} has no step {last}. It has: {some(sorted(steps), 20)}.")
    count, numbers = job.average_last or 1, sorted((n for n in steps if n <= last), reverse=True)
    if len(numbers) < count:
        raise OptionError(
            f"{run.url} has {len(numbers)} checkpoints up to step {last}, and not {count}."
        )
    source, *others = (_only(steps[number]) for number in numbers[:count])
    average = (*job.average, *(f"{url}:1.0" for url in others))
    update = {"source": source, "average": average, "step": None, "average_last": None}
    return job.model_copy(update=update | {"run_folder": job.run_folder or run.url})


def list_steps(run: Folder) -> dict[int, list[str]]:
    """The URLs of the run's checkpoints, by step."""
    inner = (each for each in run.subfolders() if urls.name(each.url) in HOLDERS)
    for folder in (run, *inner):
        steps: dict[int, list[str]] = {}
        for name, entry in folder.entries.items():
            is_checkpoint = entry.is_folder or name.endswith(
                (*torch_save.EXTENSIONS, ".safetensors")
            )
            if (
                is_checkpoint
                and not _NOT_A_STEP.fullmatch(name)
                and (step := step_of(name)) is not None
            ):
                steps.setdefault(step, []).append(entry.url)
        names = [urls.name(url) for each in steps.values() for url in each]
        if len({"epoch" in name and "step" not in name for name in names}) > 1:
            raise OptionError(
                f"{folder.url} counts both epochs and steps, so their order is not known.",
                f"Give one of them as the source: {some(names, 20)}.",
            )
        if steps:
            return steps
    raise (OptionError if run.entries else IncompleteError)(
        f"{run.url} has no checkpoints with a step in their names, such as checkpoint-500. It has: "
        f"{some(run.entries) or 'nothing'}."
    )


def step_of(name: str) -> int | None:
    found = _STEP.fullmatch(name)
    return int(found[1] or found[2]) if found else None


def _only(choices: list[str]) -> str:
    if len(choices) > 1:
        raise OptionError(
            "Several checkpoints have that step.", f"Give one of them: {some(choices)}."
        )
    return choices[0]


def _number(step: str, run: Folder, steps: dict[int, list[str]]) -> int:
    if step == "best":
        return _best(run.at(steps[max(steps)][0]), run)
    if step != "latest":
        return int(step)
    # A trainer's tracker file wins, because it is written only after a save has finished.
    tracked = (source.latest(run) for source in sources().values() if source.latest)
    numbers = (step_of(urls.name(folder.url)) for folder in tracked if folder)
    return next((number for number in numbers if number is not None), max(steps))


def _best(*folders: Folder) -> int:
    folder = next((each for each in folders if _STATE in each.names), None)
    if folder is None:
        raise OptionError(f"--step best needs Trainer's {_STATE}, which {folders[0].url} lacks.")
    best = read_json(entry := folder.file(_STATE)).get("best_model_checkpoint")
    if not best:
        raise OptionError(
            f"{entry.url} names no best checkpoint.", "Pass --step latest or a number."
        )
    if (step := step_of(re.split(r"[/\\]", str(best).rstrip("/\\"))[-1])) is None:
        raise SourceError(f"{entry.url} names {best!r} as the best, which has no step in its name.")
    return step
