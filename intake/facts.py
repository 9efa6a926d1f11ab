"""What the service has observed: plain values, from which `decide` works without any storage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptcore.errors import CkptError
from ckptflow.intake.attempts import Attempts
from ckptflow.intake.discovery import Found
from ckptflow.intake.site import Payload


class Event(NamedTuple):
    """The last `training.finished` event of a checkpoint, and what became of its flow run."""

    payload: Payload
    sent_at: float
    ended_at: float | None  # None while the flow run is scheduled or running
    is_cancelled: bool = False


@dataclass(frozen=True)
class Export:
    """A published export of a source under the source root."""

    dest: str
    source: str  # as its job had it
    sources: frozenset[str]  # with the inner folder that holds the checkpoint's files
    has_own_name: bool  # it lies at its source's path
    is_ours: bool  # the service made it, or it lies where the service would put it
    loads: bool | None
    lost: Sequence[str]  # files that are gone, or are weights of another size
    metrics: Mapping[str, float]
    evaluator: str  # stands for the gate and the text that gave the metrics
    saved_at: float  # when its source was saved; when it was made, if the source is gone
    has_source: bool


class Cancellation(NamedTuple):
    """The record that somebody has cancelled the export of a checkpoint."""

    cancelled_at: float
    is_of_this_save: bool


@dataclass(frozen=True)
class Save:
    """A checkpoint as it is saved now, with all that the service knows of it."""

    found: Found
    run: str  # the folder of its training run
    saved_at: float
    exports: Sequence[Export] = ()
    stale: frozenset[str] = frozenset()  # the folders of those exports that are stale
    event: Event | None = None
    attempts: Attempts | None = None
    cancellation: Cancellation | None = None
    is_being_exported: bool = False
    was_removed: bool = False  # retention has removed the export of this very save
    error: CkptError | None = None  # why the rest could not be observed

    @property
    def source(self) -> str:
        return self.found.source


class RemovedExport(NamedTuple):
    """What is remembered of an export that retention has removed."""

    dest: str
    source: str
    metrics: Mapping[str, float]


class BestStep(NamedTuple):
    """What one trainer_state.json says."""

    written_at: float
    step: int | None  # None if it names no best checkpoint


class TrainersBest(NamedTuple):
    """The steps that a run's trainer names as its best."""

    stated: Sequence[BestStep] = ()  # by the files that are there
    remembered: BestStep | None = None  # from an earlier look, since checkpoints get deleted

    @property
    def newest(self) -> BestStep | None:
        known = filter(None, (self.remembered, *self.stated))
        return max(known, key=lambda each: each.written_at, default=None)

    @property
    def steps(self) -> set[int]:
        known = filter(None, (self.newest, *self.stated))
        return {each.step for each in known if each.step is not None}


@dataclass(frozen=True)
class Observation:
    """One look at a site, or at a part of it."""

    saves: Sequence[Save] = ()
    exports: Sequence[Export] = ()
    removed: Sequence[RemovedExport] = ()
    trainers_best: Mapping[str, TrainersBest] = field(default_factory=dict)  # by the run's folder
