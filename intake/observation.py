"""Looks at a site's storage and records, and turns what is there into facts. It changes nothing.

The cost is linear in the number of checkpoints and exports. Each folder is listed once, and a
manifest or record is opened only if it has changed since an earlier look.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from ckptcore.checkpoint.names import natural_key
from ckptcore.containers import manifest
from ckptcore.containers.documents import read_json
from ckptcore.errors import CkptError, storage_faults
from ckptcore.formats import detection
from ckptcore.formats.steps import step_of
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Inputs
from ckptcore.workspace.leftovers import is_taken
from ckptflow.intake.attempts import Attempts
from ckptflow.intake.discovery import Found, find_checkpoints, find_exports
from ckptflow.intake.export_paths import has_own_name
from ckptflow.intake.facts import (
    BestStep,
    Cancellation,
    Event,
    Export,
    Observation,
    RemovedExport,
    Save,
    TrainersBest,
)
from ckptflow.intake.files import identify_save
from ckptflow.intake.listings import Listings
from ckptflow.intake.records import Cache, CachedRecords
from ckptflow.intake.runs import is_step, position
from ckptflow.intake.site import Site
from ckptflow.intake.staleness import Heading, Staleness, read_heading

_TRAINER_STATE = "trainer_state.json"
_STEPS_SEARCHED = 3  # for that file, from the highest down: the newest save may be unfinished


class Observer:
    """One look at a site. To see what has changed since, make a new observer."""

    def __init__(self, site: Site, cache: Cache) -> None:
        self._site, self._cache, self._listings = site, cache, Listings()
        self._notes = CachedRecords(site.records("exports"), cache)
        self._attempts = CachedRecords(site.records("attempts"), cache)
        self._removed = CachedRecords(site.records("removed"), cache)
        self._cancelled = CachedRecords(site.records("cancelled"), cache)
        self._best = CachedRecords(site.records("best"), cache)

    def observe_site(self, events: Mapping[str, Event]) -> Observation:
        found = find_checkpoints(self._site, self._listings)
        return self._observe(found, find_exports(self._site.exports, self._listings), events)

    def observe_run(self, run: str) -> Observation:
        """Look only at the training run in the folder `run`, and at the service's exports of it."""
        mirror = urls.join(self._site.exports, self._site.name_of(run)).rstrip("/")
        noted = (note for note in self._notes.all() if "dest" in note)
        dests = [note["dest"] for note in noted if urls.contains(run, note["source"])]
        dests += find_exports(mirror, self._listings)
        return self._observe(find_checkpoints(self._site, self._listings, run), dests, {})

    def observe_exports(self, folder: str) -> Observation:
        """Look only at the exports that have `folder` as their run's folder."""
        below = find_exports(folder, self._listings)
        dests = [dest for dest in below if position(dest, self._site.exports).run == folder]
        return self._observe([], dests, {})

    def run_of(self, source: str) -> str:
        """Return the folder of the training run that a checkpoint belongs to."""
        is_final_model = self._listings.final_model(source) == source
        return source if is_final_model else position(source, self._site.sources).run

    def heading(self, dest: str) -> Heading | None:
        """Return the export at `dest`. A manifest that cannot be read is the audit's business."""

        def read() -> Heading | None:
            found = self._site.export_at(dest)
            return read_heading(dest, found) if found else None

        with suppress(PermissionError, FileNotFoundError):
            if file := self._listings.file(dest, manifest.NAME):
                noted = self._notes.get(dest).get("read_from", "")  # of a public manifest
                return self._cache.get(file.url, f"{file.size} {file.stamp}{noted}", read)
        return None

    def staleness(self, export: Heading) -> Staleness:
        note = self._notes.get(export["dest"])
        return Staleness(self._site, export, note, self._listings, self._cache)

    def _observe(
        self, checkpoints: Iterable[Found], dests: Iterable[str], events: Mapping[str, Event]
    ) -> Observation:
        headings = {dest: found for dest in dests if (found := self.heading(dest))}
        exports = [self._export(each) for each in headings.values() if self._is_from_root(each)]
        by_source = defaultdict(list)  # an event may have given an export another name
        for export in exports:
            # An average under a name of its own is none of its checkpoints.
            if export.has_own_name or not headings[export.dest]["job"].get("average"):
                for source in export.sources:
                    by_source[source].append(export)
        saves = [self._save(found, by_source, headings, events) for found in checkpoints]
        removed = [
            RemovedExport(record["dest"], record["source"], record["metrics"])
            for record in self._removed.all()
            if "dest" in record
        ]
        sources = (*(save.source for save in saves), *(export.source for export in exports))
        return Observation(saves, exports, removed, self._trainers_best(sources))

    def _is_from_root(self, export: Heading) -> bool:
        source, root = export["job"]["source"], self._site.sources
        return source == root or source.startswith(f"{root}/") or urls.contains(root, source)

    def _export(self, export: Heading) -> Export:
        dest, source = export["dest"], export["job"]["source"]
        is_own_name = has_own_name(self._site, dest, source, self._listings)
        saved_at = self._listings.saved_at(source)
        written = self._listings.file(dest, manifest.NAME)
        assert written
        lost = [name for name, size in export["sizes"].items() if self._is_lost(dest, name, size)]
        return Export(
            dest=dest,
            source=source,
            sources=frozenset(export["sources"]),
            has_own_name=is_own_name,
            is_ours=is_own_name
            or self._notes.get(dest).get("fingerprint") == export["fingerprint"],
            loads=False if any(map(_is_needed_to_load, lost)) else export["loads"],
            lost=lost,
            metrics=export["metrics"],
            evaluator=export["evaluator"],
            saved_at=saved_at or written.modified,
            has_source=bool(saved_at),
        )

    def _is_lost(self, dest: str, name: str, size: int) -> bool:
        """People edit side files on purpose, so only a weights file must keep its size."""
        file = self._listings.file(dest, name)
        return file is None or (file.size != size and detection.is_weight_file(name))

    def _save(
        self,
        found: Found,
        by_source: Mapping[str, list[Export]],
        headings: Mapping[str, Heading],
        events: Mapping[str, Event],
    ) -> Save:
        site, source = self._site, found.source
        own_folder = urls.join(site.sources, found.name).rstrip("/")
        run = own_folder if found.is_final else position(source, site.sources).run
        save = Save(found, run, self._listings.saved_at(source), by_source.get(source, ()))
        try:
            with storage_faults():
                event = _event_of(site, source, events, detection.outer_folder(source) in by_source)
                if not save.exports and (moved := self._export_from_old_root(found, headings)):
                    return replace(save, exports=[moved], event=event)
                dests = (export.dest for export in save.exports)
                stale = frozenset(d for d in dests if self.staleness(headings[d]).is_stale())
                return self._with_records(replace(save, event=event, stale=stale))
        except CkptError as error:
            with suppress(OSError):
                save = replace(save, attempts=self._attempts_on(source))
            return replace(save, error=error)

    def _export_from_old_root(self, found: Found, headings: Mapping[str, Heading]) -> Export | None:
        """Find the export that this checkpoint got before the source root was moved."""
        export = headings.get(urls.join(self._site.exports, found.path))
        if not export or self._is_from_root(export):
            return None
        path = f"/{self._site.name_of(found.source)}"
        return self._export(export) if any(s.endswith(path) for s in export["sources"]) else None

    def _with_records(self, save: Save) -> Save:
        source, listings = save.source, self._listings
        attempts = self._attempts_on(source)
        removed, cancelled = self._removed.get(source), self._cancelled.get(source)
        identity = identify_save(source, listings) if removed or cancelled else None
        return replace(
            save,
            attempts=attempts,
            is_being_exported=bool(attempts and attempts.dest and is_taken(attempts.dest)),
            was_removed=bool(removed) and removed["save"] == identity,
            cancellation=Cancellation(cancelled["at"], cancelled["save"] == identity)
            if cancelled
            else None,
        )

    def _attempts_on(self, source: str) -> Attempts | None:
        """Read a checkpoint's attempts. An event's may be recorded for the step's outer folder."""
        step = position(source, self._site.sources).step
        names = [source, *([step] if step and step == detection.outer_folder(source) else [])]
        found = (Attempts.read(self._site, n, self._attempts.get(n), self._listings) for n in names)
        return next(filter(None, found), None)

    def _trainers_best(self, sources: Iterable[str]) -> dict[str, TrainersBest]:
        holders = defaultdict(set)  # for each run, the folders that hold its steps
        for run, step in (position(source, self._site.sources) for source in sources):
            if step:
                holders[run].add(urls.parent(step))
        best = {}
        for run, folders in holders.items():
            stated = [self._best_step_in(run), *map(self._best_step_below, sorted(folders))]
            record = self._best.get(run)
            remembered = BestStep(record["written_at"], record["step"]) if record else None
            best[run] = TrainersBest(list(filter(None, stated)), remembered)
        return best

    def _best_step_below(self, folder: str) -> BestStep | None:
        """Read the trainer's state of the highest step in `folder` that has one."""
        with suppress(PermissionError):
            steps = [e.url for e in self._listings.folder(folder).entries.values() if e.is_folder]
            highest = sorted(filter(is_step, steps), key=natural_key)[::-1][:_STEPS_SEARCHED]
            return next(filter(None, map(self._best_step_in, highest)), None)
        return None

    def _best_step_in(self, folder: str) -> BestStep | None:
        with suppress(CkptError, PermissionError, FileNotFoundError):  # it may be half written
            if file := self._listings.file(folder, _TRAINER_STATE):
                step = self._cache.get(file.url, file, lambda: _read_best_step(file))
                return BestStep(file.modified, step)
        return None


def _is_needed_to_load(name: str) -> bool:
    return name == "config.json" or detection.is_weight_file(name)


def _read_best_step(trainer_state: Entry) -> int | None:
    path = str(read_json(trainer_state).get("best_model_checkpoint") or "")
    return step_of(re.split(r"[/\\]", path.rstrip("/\\"))[-1])


def _event_of(
    site: Site, source: str, events: Mapping[str, Event], is_outer_exported: bool
) -> Event | None:
    """Find the event of a checkpoint. An event may have named the folder around the checkpoint."""
    outer = detection.outer_folder(source)
    if source in events or outer not in events:
        return events.get(source)
    if position(source, site.sources).step != source:
        return events[outer]
    # An event for a whole run, such as Megatron's, means one step: the one named as latest.
    with suppress(CkptError):
        if not is_outer_exported and detection.locate(outer, Inputs())[1].url == source:
            return events[outer]
    return None
