"""A service that publishes to the Hub, and one that a team reaches."""

import os
import subprocess

import httpx
import pytest

from ckptflow.service.servers import free_port
from tests.support import training
from tests.support.hub import running_hub
from tests.support.servers import CKPTFLOW, process, wait_for


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_no_address_beyond_loopback_without_authentication(cli, tmp_path, monkeypatch, host):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    roots = ("--source-root", tmp_path, "--dest-root", tmp_path / "models")
    assert "PREFECT_API_AUTH_STRING" in cli("serve", *roots, "--host", host, code=2).err


def test_retention_is_refused_on_the_hub(cli, tmp_path):
    roots = ("--source-root", tmp_path, "--dest-root", "hf://me/models")
    assert "keeps all history" in cli("serve", *roots, "--keep", 1, code=2).err


@pytest.mark.slow
def test_a_sweep_publishes_each_step_to_the_hub_once(tmp_path):
    for step in (1, 2):
        training.llama(step).save_pretrained(tmp_path / f"runs/tiny/step-{step}")
    port, roots = free_port(), ("--dest-root", "hf://me/models")
    command = [CKPTFLOW, "serve", "--source-root", tmp_path / "runs", *roots, "--settle", 0]
    command += ["--sweep", 4, "--refresh", "--host", "127.0.0.2", "--port", port]
    with running_hub(tmp_path / "hf") as hub:
        settings = hub.environment | {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path / "home")}
        settings["PREFECT_SERVER_API_AUTH_STRING"] = "team:secret"

        def history():
            return hub.repos["me/models"].branches["main"][1:] if hub.repos else []

        def sweeps(auth=("team", "secret")):
            done = {"flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
            return httpx.post(f"http://127.0.0.2:{port}/api/flow_runs/count", json=done, auth=auth)

        def status():
            return subprocess.check_output([CKPTFLOW, "status", *roots], env=os.environ | settings)

        with process(command, tmp_path / "log", **settings):
            wait_for(lambda: len(history()) == 2)
            assert sweeps(auth=None).status_code == 401
            before = sweeps().json()
            wait_for(lambda: sweeps().json() > before + 2)
            assert len(history()) == 2
            training.llama(9).save_pretrained(tmp_path / "runs/tiny/step-2")
            wait_for(lambda: len(history()) == 3)
            # The service notes the new export only after its commit.
            wait_for(lambda: status().count(b"exported") == 2)
    files = hub.repos["me/models"].files()
    assert {"tiny/step-1/model.safetensors", "tiny/step-2/README.md"} <= files.keys()
    assert not [name for name, data in files.items() if str(tmp_path).encode() in data]
    assert "Traceback" not in (tmp_path / "log").read_text()
