"""Holds each model of the Hub that a job reads at one commit, so no job mixes two revisions."""

from collections.abc import Mapping

from ckptcore.errors import IncompleteError, some
from ckptcore.formats.assets import is_asset, is_license
from ckptcore.job.options import Job
from ckptcore.storage import hub_urls, pin


def find_commits(job: Job) -> dict[str, str]:
    """The commit that each repository and revision names now."""
    places = filter(None, map(hub_urls.parse, (job.source, *job.paths)))
    heads = {place.repo_at_revision: place._replace(path="").at(place.revision) for place in places}
    pinned = {branch: hub_urls.parse(pin(url)) for branch, url in heads.items()}
    found = {branch: at for branch, at in pinned.items() if at and at.is_pinned}
    for place in found.values():
        _require_side_files(place)
    return {branch: place.revision for branch, place in found.items()}


def _require_side_files(place: hub_urls.HubPath) -> None:
    """Offline, a model would lose its stop tokens or its template with the files that it lacks."""
    from ckptcore.storage.hub import missing_offline

    if lost := [name for name in missing_offline(place) if is_asset(name) and not is_license(name)]:
        raise IncompleteError(
            f"The cache lacks {some(lost)} of {place.repo}, and HF_HUB_OFFLINE is set.",
            f"Download them first: hf download {place.repo} --revision {place.revision}",
        )


def at_commits(job: Job, commits: Mapping[str, str]) -> Job:
    def at_commit(url: str) -> str:
        place = hub_urls.parse(url)
        return (
            place.at(commits[place.repo_at_revision])
            if place and place.repo_at_revision in commits
            else url
        )

    ends = {"source": at_commit(job.source), "within": tuple(map(at_commit, job.within))}
    return job.with_paths(at_commit).model_copy(update=ends) if commits else job
