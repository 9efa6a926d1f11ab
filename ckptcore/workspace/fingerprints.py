"""Hashes that tell whether a job has been run before, on the same files."""

from xxhash import xxh3_128_hexdigest

from ckptcore.job.options import Job
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.workspace import plan_codec


def strict(job: Job, inputs: list[Entry]) -> str:
    """The fingerprint in a manifest. It changes when anything touches a file, even `chmod`."""
    return _hash([job.output_options(), [entry[:3] for entry in inputs]])


def loose(job: Job, inputs: list[Entry]) -> str:
    """The fingerprint in a workspace's name. It ignores symlinks, hard links and file modes.

    This fingerprint misses a new save that has the old sizes and times.
    """
    files = sorted((urls.real(entry.url), entry.size, entry.modified) for entry in inputs)
    return _hash([with_real_paths(job).output_options(), files])


def with_real_paths(job: Job) -> Job:
    return job.with_paths(urls.real).model_copy(update={"source": urls.real(job.source)})


def _hash(data: object) -> str:
    return xxh3_128_hexdigest(plan_codec.line(data))
