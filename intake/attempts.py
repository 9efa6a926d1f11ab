"""The sweep's memory of what has failed, so that no checkpoint is tried for ever."""

import time

from ckptcore.errors import redact
from ckptcore.job.options import Job
from ckptcore.version import VERSION
from ckptflow.intake.files import watched
from ckptflow.intake.records import digest
from ckptflow.intake.site import Site

MAX_ATTEMPTS = 3


class Attempts:
    """The count starts again when the checkpoint's files, the job or ckptflow change."""

    def __init__(self, site: Site, source: str, job: Job | None) -> None:
        """Without a job, if the checkpoint's options are what is wrong."""
        self._records, self._source = site.records("attempts"), source
        settings = job.model_dump() if job else [site.defaults.model_dump(), site.allow_hub]
        self._state = digest([settings, watched(site, source, job), VERSION])
        stored = self._records.get(source)
        stored = stored if stored.get("state") == self._state else {}
        self._count: int = stored.get("count", 0)
        self._since: float = stored.get("since", time.time())
        self.cause: str = stored.get("cause", "")

    @property
    def used_up(self) -> bool:
        return self._count >= MAX_ATTEMPTS

    def wait(self) -> float:
        """For one that is unfinished. Returns the seconds for which its files have not changed."""
        self._note(self._count, self.cause)
        return time.time() - self._since

    def begin(self) -> None:
        """Counted before the try, so that one which kills its process counts too."""
        self._note(self._count + 1, "its process died")

    def take_back(self) -> None:
        self._note(self._count - 1, self.cause)

    def fail(self, cause: str, is_final: bool) -> None:
        self._note(MAX_ATTEMPTS if is_final else self._count, cause)

    def forget(self) -> None:
        self._records.drop(self._source)

    def _note(self, count: int, cause: str) -> None:
        self._count = count
        record = {"source": redact(self._source), "count": count, "cause": cause}
        self._records.put(self._source, record | {"state": self._state, "since": self._since})
