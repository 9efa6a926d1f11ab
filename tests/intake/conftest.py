import os

import pytest

import ckptcore
from ckptcore.containers import manifest
from ckptflow.intake.discovery import exports_under
from ckptflow.intake.jobs import job_for
from ckptflow.intake.ownership import note_as_ours
from ckptflow.intake.retention import keep_newest
from ckptflow.intake.site import Payload, Site
from ckptflow.intake.staleness import is_stale, replacing_if_stale
from ckptflow.intake.sweeping import Asked, Sweep


class Team:
    """A site's events and sweeps, without the flows around them."""

    def __init__(self, folder):
        self.runs, self.models = folder / "runs", folder / "models"
        self.settings = {"source_root": self.runs, "dest_root": self.models, "settle_seconds": 0}
        self.events = {}

    @property
    def site(self):
        return Site(**self.settings)

    def job(self, source, **payload):
        return job_for(self.site, Payload(source=source, **payload))

    def export(self, source, **payload):
        self.events[self.site.inside(source)] = Asked(Payload(source=source, **payload), True)
        return self.run(replacing_if_stale(self.site, self.job(source, **payload)))

    def run(self, job):
        result = ckptcore.convert(job)
        note_as_ours(self.site, job.dest)
        keep_newest(self.site, [job.dest], spared=job.dest)
        return result

    def sweep(self):
        def convert(source, job, fault):
            try:
                self.run(job)
            except ckptcore.CkptError as error:
                return error

        outcomes = Sweep(self.site, convert, self.events.copy).run()
        return {name: outcome.status for name, outcome in outcomes.items()}

    def exports(self):
        return sorted(os.path.relpath(d, self.models) for d in exports_under(str(self.models)))

    def is_stale(self, name):
        dest = str(self.models / name)
        return is_stale(self.site, dest, manifest.require(dest))

    def tidy(self, keep):
        self.settings["keep"] = keep
        keep_newest(self.site, exports_under(str(self.models)))


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)
