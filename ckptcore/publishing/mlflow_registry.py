"""Adds a published export to MLflow's model registry. MLflow's own settings say where that is."""

import os
from importlib.util import find_spec

from ckptcore.containers.manifest import Manifest
from ckptcore.errors import OptionError

_DEST, _FINGERPRINT = "ckptflow.dest", "ckptflow.fingerprint"


def require_mlflow() -> None:
    if find_spec("mlflow") is None:
        raise OptionError("--register needs MLflow.", "Install ckptflow with its `mlflow` extra.")


def tags_of(export: Manifest, dest: str, step: int | None) -> dict[str, str]:
    model = export.get("model")
    tags = {
        _DEST: dest,
        _FINGERPRINT: export["fingerprint"],
        "step": step,
        "verified": export["job"]["verify"],
        "checked": model and model["checked"],
        "loads": model and model["loads"],
        "reference": export.get("reference", {}).get("status"),
        "gate": "passed" if "gate" in export else None,
    }
    for name, value in export.get("metrics", {}).items():
        allowed = "".join(c if c.isalnum() or c in "_- " else "_" for c in name)
        tags[f"metric.{allowed[:200]}"] = value
    return {key: str(value) for key, value in tags.items() if value is not None}


def add_version(name: str, source: str, tags: dict[str, str]) -> str:
    """Return the number of the version that has this export, which is added unless it is there."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    client = MlflowClient()
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # Only the newest version at this destination counts, since a model may return after another.
    versions = client.search_model_versions(f"name = '{name}'")
    here = [version for version in versions if version.tags.get(_DEST) == tags[_DEST]]
    newest = max(here, key=lambda version: int(version.version), default=None)
    if newest and newest.tags.get(_FINGERPRINT) == tags[_FINGERPRINT]:
        return str(newest.version)
    return str(client.create_model_version(name, source, tags=tags).version)
