"""Which exports of a training run are kept. Each policy is a small value, and nothing here does IO.

An export is removed only if it is the service's own, is named like a step, and no policy keeps it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ckptflow.intake.facts import Export, Observation, TrainersBest
from ckptflow.intake.runs import group_by_age, position, step_number
from ckptflow.intake.site import Site

# Newest first. The exports of one step, such as an actor and a critic, share an inner list.
Ages = list[list[Export]]


class Policy(Protocol):
    def select(self, ages: Ages) -> Iterable[Export]:
        """Return the exports that this policy keeps."""


@dataclass(frozen=True)
class KeepNewest:
    count: int

    def select(self, ages: Ages) -> Iterable[Export]:
        return _flatten(ages[: self.count])


@dataclass(frozen=True)
class KeepLatest:
    """Keeps the newest export that loads. A newer one that does not load cannot displace it."""

    def select(self, ages: Ages) -> list[Export]:
        return [next((each for each in _flatten(ages) if each.loads is not False), ages[0][0])]


@dataclass(frozen=True)
class KeepBest:
    """Keeps the exports with the best value of a metric. Of two equal ones, the newer is better.

    Values from different gates or texts cannot be compared, so each of those has its own best
    exports. Those of the newest export's evaluator come first.
    """

    count: int
    metric: str
    is_lower_better: bool

    def select(self, ages: Ages) -> list[Export]:
        sign = 1 if self.is_lower_better else -1
        rated = defaultdict(list)
        for export in _flatten(ages):
            if self.metric in export.metrics and export.loads is not False:
                rated[export.evaluator].append(export)
        ranked = (
            sorted(each, key=lambda e: sign * e.metrics[self.metric]) for each in rated.values()
        )
        return [export for each in ranked for export in each[: self.count]]


@dataclass(frozen=True)
class KeepUnrated:
    """Keeps the exports that lack a metric, since any of them might be the best."""

    metric: str

    def select(self, ages: Ages) -> Iterable[Export]:
        return (export for export in _flatten(ages) if self.metric not in export.metrics)


@dataclass(frozen=True)
class KeepSteps:
    """Keeps the exports of certain steps, such as the one that the trainer names as its best."""

    numbers: frozenset[int]
    source_root: str

    def select(self, ages: Ages) -> Iterable[Export]:
        return (
            e for e in _flatten(ages) if step_number(e.source, self.source_root) in self.numbers
        )


class Series(NamedTuple):
    """The service's exports of one training run that lie in one folder."""

    folder: str
    run: str
    ages: Ages
    is_alone: bool  # no other run has steps in the folder


def find_series(site: Site, exports: Iterable[Export]) -> Iterator[Series]:
    folders: dict[str, list[Export]] = defaultdict(list)
    for export in exports:
        if export.is_ours:
            folders[position(export.dest, site.exports).run].append(export)
    for folder, members in sorted(folders.items()):
        places = [position(export.source, site.sources) for export in members]
        runs: dict[str, list[Export]] = {place.run: [] for place in places if place.step}
        for export, place in zip(members, places, strict=True):
            # A final model's source is its run.
            for run in {place.run, export.source} & runs.keys():
                runs[run].append(export)
        for run, of_run in runs.items():
            yield Series(folder, run, order_exports(site, of_run), is_alone=len(runs) == 1)


def order_exports(site: Site, exports: Iterable[Export]) -> Ages:
    """Order the exports of one run, newest first."""
    return _put_abandoned_last(group_by_age(exports, site.sources))


def select_removable(site: Site, series: Series, observation: Observation) -> list[Export]:
    best = observation.trainers_best.get(series.run, TrainersBest())
    kept = {e.dest for policy in _policies(site, best) for e in policy.select(series.ages)}
    return [
        export
        for export in _flatten(series.ages)
        if export.dest not in kept
        # An event may have given a step a name that is meant to last, such as `best`.
        and position(export.source, site.sources).step
        and position(export.dest, site.exports).step
    ]


def select_latest(ages: Ages) -> Export:
    return KeepLatest().select(ages)[0]


def select_best(site: Site, ages: Ages) -> Export | None:
    """Return the best export by the site's metric, if the site has one."""
    policy = _keep_best(site)
    return next(iter(policy.select(ages)), None) if policy else None


def _policies(site: Site, best: TrainersBest) -> list[Policy]:
    policies: list[Policy] = [KeepNewest(site.keep or 1), KeepLatest()]
    policies.append(KeepSteps(frozenset(best.steps), site.sources))
    if keep_best := _keep_best(site):
        policies += keep_best, KeepUnrated(keep_best.metric)
    return policies


def _keep_best(site: Site) -> KeepBest | None:
    rule = site.keep_best
    return KeepBest(rule.count, rule.name, rule.is_lower_better) if rule else None


def _put_abandoned_last(ages: Ages) -> Ages:
    """Count a step as the oldest if its checkpoint is gone and a lower step was saved after it.

    That happens when a run starts again in its folder.
    """
    current: Ages = []
    abandoned: Ages = []
    newest_below = 0.0
    for age in reversed(ages):
        is_abandoned = all(not each.has_source and each.saved_at < newest_below for each in age)
        (abandoned if is_abandoned else current).append(age)
        newest_below = max([newest_below, *(each.saved_at for each in age if each.has_source)])
    return current[::-1] + abandoned[::-1]


def _flatten(ages: Ages) -> list[Export]:
    return [export for age in ages for export in age]
