"""`--register`, with a real MLflow on SQLite."""

import os
import subprocess
import sys

import pytest

from tests.support import models, training
from tests.support.servers import CKPTFLOW
from tests.support.tensors import assert_same, exported

LOOK = """
import mlflow, sys
client = mlflow.MlflowClient()
(version,) = client.search_model_versions("name = 'tiny'")
assert {"step": "20", "loads": "True", "metric.accuracy": "0.5"}.items() <= version.tags.items()
mlflow.artifacts.download_artifacts("models:/tiny/1", dst_path=sys.argv[1])
"""
GATE = """sh -c 'echo "{\\"accuracy\\": 0.5}"'"""


@pytest.mark.parametrize("how", [["--direct"], pytest.param([], marks=pytest.mark.slow)])
def test_one_version_that_resolves_to_the_export(tmp_path, out, how):
    source = models.step(tmp_path / "step-20", model := training.llama())

    def run(*command, registry=f"sqlite:///{tmp_path}/mlflow.db"):
        settings = {"MLFLOW_TRACKING_URI": registry, "MLFLOW_DISABLE_TELEMETRY": "true"}
        environment = os.environ | settings
        return subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )

    command = [CKPTFLOW, "convert", source, out, *how, "--gate", GATE, "--register", "mlflow:tiny"]
    failed = run(*command, registry="nowhere://")
    assert failed.returncode == 5 and "is published, but MLflow" in failed.stderr
    assert_same(exported(out), model.state_dict())
    for _ in range(2):
        assert "Registered models:/tiny/1" in (done := run(*command)).stdout, done.stderr
    assert (done := run(sys.executable, "-c", LOOK, tmp_path / "got")).returncode == 0, done.stderr
    assert_same(exported(tmp_path / "got"), model.state_dict())
    if how:  # a model that returns after another is the newest version again
        run(*command, "--overwrite", "--dtype", "bf16")
        assert "Registered models:/tiny/3" in run(*command, "--overwrite").stdout


def test_only_mlflow_is_known(convert, tmp_path):
    assert "mlflow" in convert(tmp_path, "--register", "wandb:tiny", code=2).err
