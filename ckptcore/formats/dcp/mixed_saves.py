"""Finds a DCP folder in which a newer save died while it overwrote an older one.

The old `.metadata` stays until a save has finished, and it fits the new files too. DCP writes no
mark of the save into its data files. Two things can still show the mixture:

1. The optimizer's step counters, which DCP spreads over the ranks' files. They survive a copy.
2. The files' times. A save writes `.metadata` right after its last data file, so a later save
   shows as a long pause before the newer files. A copy goes on at its own pace instead.

Equal counters do not clear a folder, because a restarted run saves the same step again.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptcore.errors import IncompleteError, some
from ckptcore.formats.rank_files import read_step, require_one_step
from ckptcore.report import Report
from ckptcore.storage import background, urls
from ckptcore.storage.base import Entry
from ckptcore.tensors.node import Node

Counters = Mapping[str, Mapping[str, Node]]  # by a data file's URL, and then by tensor name

_MOST_FILES_SAMPLED = 32
_CLOCK_SKEW = 2  # seconds
_SHORTEST_PAUSE = 10  # seconds
_LONGEST_SAVE = 600  # seconds from the first finished data file to `.metadata`
_SLOWEST_COPY = 1e6  # bytes per second


class _Times(NamedTuple):
    """The data files, split by whether they were written before or after `.metadata`."""

    metadata: float
    older: list[Entry]
    newer: list[Entry]

    @property
    def pause(self) -> float:
        return min(entry.modified for entry in self.newer) - self.metadata

    @property
    def has_pause(self) -> bool:
        """Whether a quick series of files ends with `.metadata`, long before the next file."""
        if not (self.older and self.newer):
            return False
        span = self.metadata - min(entry.modified for entry in self.older)
        return span < _LONGEST_SAVE and self.pause > max(_SHORTEST_PAUSE, 10 * span)


def refuse_mixed_saves(
    files: Sequence[Entry],
    metadata: Entry | None,
    counters: Counters,
    saved_at: str,
    report: Report,
) -> None:
    """`saved_at` is the path that `.metadata` records. Metadata per rank makes `metadata` None."""
    written = metadata.modified if metadata else float("inf")
    older = [entry for entry in files if entry.modified <= written + _CLOCK_SKEW]
    times = _Times(written, older, [e for e in files if e.modified > written + _CLOCK_SKEW])
    sampled = [*_spread(times.older, counters), *_spread(times.newer, counters)]
    first_counters = [next(iter(counters[url].values())) for url in sampled]
    if len(sampled) > 1 and len(set(_read_steps(first_counters, sampled))) > 1:
        _judge_counters(counters, times)
    if times.has_pause:
        _judge_pause(times, saved_at, report)


def _spread(files: list[Entry], counters: Counters) -> list[str]:
    """The URLs of a few of the files that have a counter, evenly spaced."""
    having = [entry.url for entry in files if entry.url in counters]
    return having[:: 1 + len(having) // _MOST_FILES_SAMPLED]


def _read_steps(counters: list[Node], files: list[str]) -> list[int | None]:
    if all(map(urls.is_local, files)):
        return [read_step(counter) for counter in counters]
    return background.each(read_step, counters)


def _judge_counters(counters: Counters, times: _Times) -> None:
    """Refuse if the counters differ by file. In a right save they can differ only by parameter.

    A parameter that was frozen or unused for a while has a lower count. Such a count is no fault
    unless the file, and not the parameter, explains it.
    """
    places = sorted((name, url) for url, held in counters.items() for name in held)
    steps = _read_steps([counters[url][name] for name, url in places], list(counters))
    by_file: dict[str, int | None] = {}
    for (_, url), step in zip(places, steps, strict=True):
        if by_file.setdefault(url, step) != step:
            return
    changes = [(a[0], b[0]) for a, b in pairwise(places) if by_file[a[1]] != by_file[b[1]]]
    has_several_each = len(places) >= 2 * len(by_file)
    is_interleaved = has_several_each and len(changes) > 2 * len(set(steps))
    replicas_differ = any(first == second for first, second in changes)
    older, newer = ({by_file[e.url] for e in side if e.url in by_file} for side in times[1:])
    follows_times = has_several_each and len(older) == len(newer) == 1
    if is_interleaved or replicas_differ or follows_times:
        require_one_step(by_file)


def _judge_pause(times: _Times, saved_at: str, report: Report) -> None:
    folder = urls.parent(times.newer[0].url)
    cause = (
        f"{some((urls.name(entry.url) for entry in times.newer), 3)} in {folder} changed "
        f"{times.pause:,.0f} seconds or more after .metadata and the other data files."
    )
    # A copy can take that long for its next files. It can also take `.metadata` after one file.
    copying = sum(entry.size for entry in times.newer) / _SLOWEST_COPY
    could_be_copy = times.pause < copying or len(times.older) == 1
    if could_be_copy and not _is_same_place(folder, saved_at):
        report.warn(
            f"{cause} Unless the folder was copied slowly, a later save over it did not finish, "
            "and the files are of different saves."
        )
        return
    raise IncompleteError(
        f"{cause} So a later save over this folder has not finished, and the files are of "
        "different saves.",
        "Let the save finish, or export an earlier step. If you know that the times are only those "
        "of an interrupted copy, copy .metadata once more.",
    )


def _is_same_place(folder: str, saved_at: str) -> bool:
    """Whether the trainer saved into this very folder, by an absolute or a relative path."""
    path = saved_at.removeprefix("./").rstrip("/")
    return bool(path) and (folder == path or folder.endswith(f"/{path}"))
