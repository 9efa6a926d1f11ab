"""A sweep and another run reach for one checkpoint."""

import subprocess
import sys

import pytest

from tests.support.servers import wait_for
from tests.support.tensors import save_dcp, weights

# The other run takes the destination after the sweep's last look, which no timing could arrange.
SWEEP = """
import sys
from ckptcore.workspace.run import Run
from ckptflow.flows.sweep import sweep
from ckptflow.intake.site import Site
from ckptflow.intake.sweep import Sweep
from prefect.events import emit_event

def export_too_late(self, order, export=Sweep._export):
    with Run(order.job):
        return export(self, order)

Sweep._export = export_too_late
site = Site(source_root=sys.argv[1], dest_root=sys.argv[2], settle_seconds=0)
print(*sweep(site).values())
emit_event("test.ended", {"prefect.resource.id": "race"}, payload={"root": sys.argv[1]})
"""


@pytest.mark.slow
def test_a_sweep_that_loses_a_checkpoint_to_another_run_announces_no_failure(server, tmp_path):
    save_dcp(weights(), tmp_path / "runs/raced/step-1")
    command = [sys.executable, "-c", SWEEP, tmp_path / "runs", tmp_path / "models"]
    assert subprocess.check_output(command, text=True).strip() == "being exported by another run"
    wait_for(lambda: server.events("test.ended", str(tmp_path)))  # events arrive in order
    assert not server.events("checkpoint.failed", str(tmp_path))
    (run,) = server.ended("convert raced")
    assert run["state_name"] == "Skipped"
