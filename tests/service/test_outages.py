"""`convert` and `serve` on somebody else's server, which has CSRF protection and goes away."""

import json
import ssl
import subprocess

import pytest
import torch

from ckptflow.client import notify
from tests.support.servers import CKPTFLOW, Proxy, process, wait_for
from tests.support.tensors import assert_same, exported, save_dcp, weights

pytestmark = pytest.mark.slow


def test_convert_outlives_its_server_and_the_event_comes_later(server, gate, tmp_path, out):
    command = [CKPTFLOW, "convert", save_dcp(weights(), tmp_path / "in"), out, "--json"]
    with Proxy(server.url) as proxy:
        url = f"{proxy.url}/api"
        with process(
            [*command, "--gate", gate.command], tmp_path / "log", PREFECT_API_URL=url
        ) as run:
            wait_for(gate.holding.exists)
            proxy.fault = lambda *_: "drop"
            gate.hold.unlink()
            assert run.wait(90) == 0
        assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["status"] == "published"
        assert not server.events("checkpoint.published", str(out))
        proxy.fault = lambda *_: None
        with process(command, tmp_path / "log", PREFECT_API_URL=url) as run:
            assert run.wait(90) == 0
    wait_for(lambda: len(server.events("checkpoint.published", str(out))) == 2)
    events = server.events("checkpoint.published", str(out))
    assert sorted(event["status"] for event in events) == ["published", "unchanged"]
    assert all("config" in event["warnings"][0] for event in events)


def test_a_restart_resumes_an_events_run_and_a_waiting_one_makes_room(server, gate, tmp_path):
    runs, models, log = tmp_path / "runs", tmp_path / "models", tmp_path / "log"
    save_dcp(weights(), runs / "one/resumed")
    (save_dcp(weights(), runs / "two/resumed") / ".metadata").rename(tmp_path / ".metadata")
    command = [CKPTFLOW, "serve", "--source-root", runs, "--dest-root", models, "--limit", 1]
    command += ["--sweep", "off", "--settle", 0, "--allow-unloadable", "--gate", gate.command]
    with process(command, log, PREFECT_FLOWS_HEARTBEAT_FREQUENCY="100"):
        wait_for(lambda: "UI: " in log.read_text())
        notify(runs / "two/resumed")
        wait_for(lambda: "Waiting: " in log.read_text())
        notify(runs / "one/resumed", "named", {"dtype": "bf16"})
        wait_for(gate.holding.exists)
    assert server.runs("one/resumed", "SCHEDULED") and not server.events(
        "checkpoint.failed", "resumed"
    )
    (watchdog,) = [a for a in server.post("/automations/filter", {}) if "heartbeat" in a["name"]]
    assert watchdog["trigger"]["within"] == 400
    gate.hold.unlink()
    (tmp_path / ".metadata").rename(runs / "two/resumed/.metadata")
    with process(command, log):
        ended = server.ended("/resumed", count=2)
    assert [run["state_name"] for run in ended] == ["DoesNotLoad"] * 2
    assert_same(exported(models / "named"), weights(dtype=torch.bfloat16))
    assert "Traceback" not in log.read_text()


def test_notify_behind_a_private_ca_and_a_header(cli, server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    proxy = Proxy(server.url)
    proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
    with proxy:
        monkeypatch.setenv("PREFECT_API_URL", f"{proxy.url.replace('http', 'https')}/api")
        assert "PREFECT_API_SSL_CERT_FILE" in cli("notify", "x", code=5).err
        monkeypatch.setenv("PREFECT_API_SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("PREFECT_CLIENT_CUSTOM_HEADERS", '{"X-Team": "speech"}')
        cli("notify", "x")
    assert proxy.log[-1][3]["X-Team"] == "speech"
