"""Holds each model of the Hub that a job reads at one commit, so no job mixes two revisions."""

from collections.abc import Mapping

from ckptcore.job.options import Job
from ckptcore.storage import hub_urls, pin


def find_commits(job: Job) -> dict[str, str]:
    """The commit that each repository and revision names now."""
    places = filter(None, map(hub_urls.parse, (job.source, *job.paths)))
    heads = {place.repo_at_revision: place._replace(path="").at(place.revision) for place in places}
    pinned = {branch: hub_urls.parse(pin(url)) for branch, url in heads.items()}
    return {branch: at.revision for branch, at in pinned.items() if at and at.is_pinned}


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
