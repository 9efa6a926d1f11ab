"""Whether an export is still what its checkpoint and its options would give.

An export's options are inherited from the site and from its run's files, except for its own
options: those that its event gave. A change of an inherited option makes the export stale.
"""

from contextlib import suppress
from typing import Any, TypedDict

from ckptcore.api.convert import is_current
from ckptcore.containers import manifest
from ckptcore.errors import CkptError, redact
from ckptcore.formats.steps import PICKING
from ckptcore.job.options import Job
from ckptcore.job.paths import MAY_BE_HUB
from ckptcore.storage import urls
from ckptcore.version import VERSION
from ckptflow.intake.export_paths import sources_of
from ckptflow.intake.files import extra_paths, identify_inputs
from ckptflow.intake.jobs import identify_options, inherited_fields, is_allowed_on_hub, site_fields
from ckptflow.intake.listings import Listings
from ckptflow.intake.records import Cache, Record
from ckptflow.intake.site import Site


class Heading(TypedDict):
    """The part of a manifest that the intake needs, which is small enough to cache."""

    dest: str
    fingerprint: str
    version: str
    job: dict[str, Any]
    sources: list[str]
    has_config: bool
    loads: bool | None
    metrics: dict[str, float]
    evaluator: str
    sizes: dict[str, int]  # of the files that lie directly in the export's folder


def read_heading(dest: str, found: manifest.Manifest) -> Heading:
    return {
        "dest": dest,
        "fingerprint": found["fingerprint"],
        "version": found["ckptflow_version"],
        "job": found["job"],
        "sources": sorted(sources_of(found)),
        "has_config": "config.json" in found["files"],
        "loads": found["model"]["loads"] if "model" in found else None,
        "metrics": found.get("metrics", {}),
        "evaluator": f"{found.get('gate')} {found.get('text')}",
        "sizes": {name: file["size"] for name, file in found["files"].items() if "/" not in name},
    }


class Staleness:
    """Judges one export. While no file has changed, that takes no read beyond the listings."""

    def __init__(
        self, site: Site, export: Heading, note: Record, listings: Listings, cache: Cache
    ) -> None:
        """`note` is the export's record, which the service wrote when it published the export."""
        self._site, self._export, self._listings, self._cache = site, export, listings, cache
        self._note = note if note.get("fingerprint") == export["fingerprint"] else {}
        self._dest, self._source = export["dest"], export["job"]["source"]

    def is_stale(self) -> bool:
        return self._have_options_changed() or self._has_source_changed()

    def own_options(self) -> list[str]:
        """Name the options that the export keeps, whatever the site and the run's files say."""
        if "own_options" in self._note:
            return list(self._note["own_options"])
        return self._cache.get(f"own {self._dest}", self._export["fingerprint"], self._infer_own)

    def todays_job(self) -> Job:
        """Return the job that would make the export now."""
        return self._job_with(self.own_options())

    def _job_with(self, own_options: list[str]) -> Job:
        recorded = self._recorded_job()
        fields: dict[str, Any] = inherited_fields(self._site, self._source) | dict.fromkeys(PICKING)
        fields |= recorded.model_dump(include={"dest", *own_options})
        return Job.parse(fields | {"within": [*fields["within"], *recorded.within]})

    def _recorded_job(self) -> Job:
        """Return the job that made the export, under today's roots and gate."""
        site = self._site
        fields = {**self._export["job"], **site_fields(site, self._source), "dest": self._dest}
        on_hub = (fields.get(key) or "" for key in MAY_BE_HUB)
        fields["within"] += [url for url in on_hub if is_allowed_on_hub(site, url)]
        return Job.parse(fields, urls.join(self._dest, manifest.NAME))

    def _infer_own(self) -> list[str]:
        """Without a record, take each option that is not inherited today as the export's own."""
        recorded = self._recorded_job()
        try:
            own = _differences(recorded, self._job_with([]))
        except CkptError:
            own = set(self._export["job"])
        is_waiting_for_assets = not self._export["has_config"] and not recorded.assets
        return sorted(own - {"source", *(["assets"] if is_waiting_for_assets else [])})

    def _have_options_changed(self) -> bool:
        own = self.own_options()

        def compare() -> bool:
            with suppress(CkptError):  # a broken ckptflow.yaml says nothing about this export
                return bool(_differences(self._recorded_job(), self._job_with(own)))
            return False

        options = identify_options(self._site, self._source, self._listings)
        state = [self._export["fingerprint"], options, own]
        return self._cache.get(f"options {self._dest}", state, compare)

    def _has_source_changed(self) -> bool:
        paths = self._cache.get(
            f"paths {self._dest}",
            self._export["fingerprint"],
            lambda: extra_paths(self._site, self._recorded_job()),
        )
        inputs = identify_inputs(self._site, self._source, paths, self._listings)
        if inputs == self._note.get("inputs"):
            return False
        state = [self._export["fingerprint"], inputs]
        return self._cache.get(f"source {self._dest}", state, lambda: self._compare_source(paths))

    def _compare_source(self, paths: list[str]) -> bool:
        """Plan the recorded job again. If only the content can tell, that reads the source once."""
        job, listings = self._recorded_job(), self._listings
        files = [*listings.checkpoint_files(self._source)]
        files += listings.shared_files(job.run_folder) if job.run_folder else []
        files += [file for url in paths for file in listings.checkpoint_files(url, 0)]
        written = listings.file(self._dest, manifest.NAME)
        has_newer_file = bool(written and any(file.modified > written.modified for file in files))
        # Another version may plan otherwise, which is no reason to replace what it made.
        if has_newer_file or self._export["version"] == VERSION:
            with suppress(CkptError):  # then the times decide
                return not is_current(job)
        return has_newer_file


def _differences(first: Job, second: Job) -> set[str]:
    """Name the options that differ and that decide an export's bytes."""
    one, other = (
        job.with_paths(lambda path: redact(urls.real(path))).output_options()
        for job in (first, second)
    )
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}
