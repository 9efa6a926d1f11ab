"""The sweep's memory of what has failed, so that no checkpoint is tried for ever."""

import json

from xxhash import xxh3_128_hexdigest

from ckptcore.errors import redact
from ckptcore.job.options import Job
from ckptcore.storage import read_bytes, store, urls
from ckptcore.version import VERSION
from ckptflow.tasks.intake.site import Site
from ckptflow.tasks.intake.watching import snapshot

MAX_ATTEMPTS = 3
FOLDER = ".ckptflow-attempts"


class Attempts:
    """The count starts again when the checkpoint's files, the job or ckptflow change."""

    def __init__(self, site: Site, job: Job) -> None:
        self._folder = urls.join(site.exports, FOLDER)
        self._url = urls.join(self._folder, f"{xxh3_128_hexdigest(job.dest.encode())}.json")
        state = [job.model_dump(), snapshot(job.source), VERSION]
        self._record = {
            "source": redact(job.source),
            "state": xxh3_128_hexdigest(json.dumps(state).encode()),
        }
        try:
            stored = json.loads(read_bytes(self._url) or b"")
        except ValueError:
            stored = {}
        self._count: int = stored["count"] if stored.get("state") == self._record["state"] else 0

    @property
    def used_up(self) -> bool:
        return self._count >= MAX_ATTEMPTS

    def count(self, final: bool = False) -> None:
        """Called before a try, so that one which kills its process counts too."""
        self._count = MAX_ATTEMPTS if final else self._count + 1
        store(self._url).make_folder(self._folder)
        data = json.dumps({**self._record, "count": self._count}).encode()
        store(self._url).write_bytes(self._url, data)

    def forget(self) -> None:
        store(self._url).remove(self._url)
