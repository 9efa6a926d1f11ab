"""register: add the published export to a model registry. A failure leaves the export as it is."""

import logging
from pathlib import Path

from ckptcore.containers import manifest
from ckptcore.errors import StorageError, redact, storage_faults
from ckptcore.formats.detection import outer_folder
from ckptcore.formats.steps import step_of
from ckptcore.job.options import Job
from ckptcore.publishing import mlflow_registry
from ckptcore.stages.result import Result
from ckptcore.storage import pin, urls
from ckptcore.util.child import brief

log = logging.getLogger(__name__)


def with_registration(job: Job, result: Result) -> Result:
    registered = register(job, result.source) if job.register_as else None
    return result.model_copy(update={"registered": registered})


def register(job: Job, source: str) -> str:
    """Return the version's URI. `source` is the checkpoint that the export was made from."""
    assert job.register_as
    name, dest = job.register_as.partition(":")[2], urls.normalize(job.dest)
    with storage_faults():
        place = pin(dest)
        export = manifest.require(place)
    steps = (step_of(urls.name(url)) for url in (source, outer_folder(source), urls.parent(source)))
    step = next((step for step in steps if step is not None), None)
    tags = mlflow_registry.tags_of(export, redact(dest), step)
    uri = Path(place).as_uri() if urls.is_local(place) else redact(place)
    try:
        version = f"models:/{name}/{mlflow_registry.add_version(name, uri, tags)}"
    except Exception as error:  # whatever MLflow's stores raise
        raise StorageError(
            f"{dest} is published, but MLflow has not registered it: {brief(error)}.",
            "Check MLFLOW_TRACKING_URI, and run the same command again, which only registers.",
        ) from error
    log.info(f"Registered {version}")
    return version
