"""A site's events and sweeps, without the flows around them."""

import os
import time

from ckptcore.errors import Stopped
from ckptcore.stages.pipeline import Stages, run_stages
from ckptcore.workspace.run import Run
from ckptflow.intake.discovery import find_exports
from ckptflow.intake.facts import Event
from ckptflow.intake.jobs import make_job
from ckptflow.intake.listings import Listings
from ckptflow.intake.observation import Observer
from ckptflow.intake.orders import Order, fulfil
from ckptflow.intake.site import Payload, Site
from ckptflow.intake.status import describe_runs
from ckptflow.intake.sweep import Host, Sweep


class Team:
    def __init__(self, folder):
        self.runs, self.models = folder / "runs", folder / "models"
        self.settings = {"source_root": self.runs, "dest_root": self.models, "settle_seconds": 0}
        self.events = {}  # what the server would remember
        self.cancels = False  # whether somebody cancels each export just before it is published

    @property
    def site(self):
        return Site(**self.settings)

    def job(self, source, **payload):
        return make_job(self.site, Payload(source=source, **payload))

    def export(self, source, **fields):
        payload, sent_at = Payload(source=source, **fields), time.time()
        try:
            return self._fulfil(Order.of_event(self.site, payload, self.job(source, **fields)))
        finally:
            if "average_last" not in payload.options:
                event = Event(payload, sent_at, time.time(), self.cancels)
                self.events[self.site.inside(source)] = event

    def sweep(self):
        return {name: outcome.status for name, outcome in self.sweep_and_observe()[0].items()}

    def sweep_and_observe(self):
        return Sweep(self.site, Host(self.events.copy, self._fulfil, lambda *_: None)).run()

    def exports(self):
        found = find_exports(str(self.models), Listings())
        return sorted(os.path.relpath(dest, self.models) for dest in found)

    def steps(self):
        """What `ckptflow status` lists, by path."""
        site = self.site
        runs = describe_runs(site, Observer(site, site.cache()).observe_site({}))
        return {f"{run.name}/{step.name}": step for run in runs for step in run.steps}

    def is_stale(self, name):
        observer = Observer(self.site, self.site.cache())
        return observer.staleness(observer.heading(str(self.models / name))).is_stale()

    def _fulfil(self, order):
        return fulfil(self.site, order, self._run_job, lambda: self.cancels)

    def _run_job(self, job, wrap_stages):
        def cancel(workspace):
            raise Stopped("Stopped.")

        def per_file(stage, planned):
            return [stage(planned.workspace, file) for file in planned.summary.weight_files]

        with Run(job) as run:
            stages = Stages(publish=cancel) if self.cancels else Stages()
            return run_stages(run, wrap_stages(stages), per_file)
