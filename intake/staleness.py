"""Whether an export is still what its source gives, which may have been saved again."""

from contextlib import suppress

from ckptcore.api.convert import is_current
from ckptcore.containers import manifest
from ckptcore.errors import CkptError
from ckptcore.formats.steps import with_steps_chosen
from ckptcore.job.options import Job
from ckptcore.job.paths import MAY_BE_HUB
from ckptcore.storage import store, urls
from ckptcore.version import VERSION
from ckptcore.workspace.destination import export_at
from ckptflow.intake.export_paths import sources_of
from ckptflow.intake.files import watched
from ckptflow.intake.jobs import is_allowed_on_hub, job_for, sites_part
from ckptflow.intake.records import digest
from ckptflow.intake.site import Payload, Site


def job_of(site: Site, dest: str, export: manifest.Manifest) -> Job:
    """The job that made an export, under today's fence and gate."""
    fields = export["job"] | sites_part(site, export["job"]["source"])
    fields["dest"] = dest
    on_hub = (fields.get(key) or "" for key in MAY_BE_HUB)
    fields["within"] += [url for url in on_hub if is_allowed_on_hub(site, url)]
    if "config.json" not in export["files"] and not fields.get("assets"):
        with suppress(CkptError):  # its run's file may name some by now
            today = job_for(site, Payload(source=fields["source"]))
            fields |= {"assets": today.assets, "within": [*fields["within"], *today.within]}
    if fields.get("verify") == "model":  # the manifest does not have its reference logits
        fields["reference_logits"] = site.defaults.absolute().reference_logits
    return Job.parse(fields, urls.join(dest, manifest.NAME))


def is_stale(site: Site, dest: str, export: manifest.Manifest) -> bool:
    """It costs a listing while no file has changed, and else a plan or one read of the source."""
    job, records = job_of(site, dest, export), site.records("staleness")
    files = watched(site, job.source, job)
    state = digest([export["fingerprint"], files])
    if (known := records.get(dest)).get("state") == state:
        return bool(known["stale"])
    written = store(dest).stat(urls.join(dest, manifest.NAME))
    stale = bool(written and any(file.modified > written.modified for file in files))
    # Another version may plan otherwise, which is no reason to replace what it made.
    if stale or export["ckptflow_version"] == VERSION:
        with suppress(CkptError):  # then the times decide
            stale = not is_current(job)
    records.put(dest, {"state": state, "stale": stale})
    return stale


def replacing_if_stale(site: Site, job: Job) -> Job:
    """Under `serve --refresh`, a job may replace a stale export of its own source."""
    found = export_at(job.dest) if site.refresh else None
    source = with_steps_chosen(job).source if found else None
    if found and source in sources_of(found) and is_stale(site, job.dest, found):
        return job.model_copy(update={"overwrite": True})
    return job
