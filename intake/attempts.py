"""The record of a checkpoint's failed exports, so that the sweep tries none for ever."""

import time
from typing import NamedTuple, Self

from ckptcore.containers import manifest
from ckptcore.errors import CkptError, OptionError, SourceError, VerificationError, redact
from ckptcore.job.options import Job
from ckptcore.version import VERSION
from ckptflow.intake.files import extra_paths, identify_inputs
from ckptflow.intake.jobs import identify_options
from ckptflow.intake.listings import Listings
from ckptflow.intake.records import Record, digest
from ckptflow.intake.site import Site

MAX_ATTEMPTS = 3
LASTING_ERRORS = (OptionError, SourceError, VerificationError)  # trying again does not mend these


class Attempts(NamedTuple):
    """The attempts on one checkpoint since its files, its options or ckptflow last changed."""

    source: str
    state: str  # a hash of all that makes the count start again
    dest: str | None  # None if the checkpoint's options are too wrong to give a job
    paths: list[str]  # what its job reads beside the source
    since: float  # when this state was first seen
    tries: int = 0
    cause: str = ""  # why the last attempt failed, or why none has begun
    remedy: str = ""

    @classmethod
    def read(cls, site: Site, source: str, record: Record, listings: Listings) -> Self | None:
        """Return the attempts in `record`, unless something has changed since."""
        if record.keys() != set(cls._fields):
            return None
        stored = cls(**record)._replace(source=source)
        is_current = stored.state == _state(site, source, stored.dest, stored.paths, listings)
        return stored if is_current else None

    @classmethod
    def of_job(cls, site: Site, source: str, job: Job | None) -> Self:
        """Return the attempts so far on the job of a checkpoint, which may be none."""
        listings = Listings()
        dest, paths = (job.dest, extra_paths(site, job)) if job else (None, [])
        new = cls(source, _state(site, source, dest, paths, listings), dest, paths, time.time())
        stored = cls.read(site, source, site.records("attempts").get(source), listings)
        return stored if stored and stored.state == new.state else new

    @property
    def are_used_up(self) -> bool:
        return self.tries >= MAX_ATTEMPTS

    def begin(self) -> Self:
        """Count an attempt before it is made, so that one which kills its process counts too."""
        return self._replace(tries=self.tries + 1, cause="Its process died.", remedy="")

    def fail(self, error: CkptError) -> Self:
        tries = MAX_ATTEMPTS if isinstance(error, LASTING_ERRORS) else self.tries + 1
        return self._replace(tries=tries, cause=error.cause, remedy=error.remedy)

    def write(self, site: Site) -> None:
        site.records("attempts").put(self.source, self._asdict() | {"source": redact(self.source)})


def _state(site: Site, source: str, dest: str | None, paths: list[str], listings: Listings) -> str:
    inputs = identify_inputs(site, source, paths, listings)
    export = dest and listings.file(dest, manifest.NAME)
    in_the_way = dest and export and [export, sorted(listings.folder(dest).entries)]
    options = identify_options(site, source, listings)
    return digest([inputs, options, dest, in_the_way, VERSION])
