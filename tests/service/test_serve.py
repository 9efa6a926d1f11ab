"""One real `ckptflow serve`, driven from outside. The last test stops it."""

import base64
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from ckptflow.client import NotifyError, notify
from ckptflow.service.servers import free_port, own_server
from tests.support import stalling, training
from tests.support.quantized import wide
from tests.support.servers import BIN, CKPTFLOW, Api, Proxy, is_listening, process, wait_for
from tests.support.tensors import (
    assert_same,
    digests,
    exported,
    flip_bit,
    require,
    save_dcp,
    under,
    weights,
)
from tests.test_docs import block_with

ROOT = Path(__file__).parents[2]
METRICS = {"loss": 1.25, "a|b": 2}
GATE = shlex.join(["sh", "-c", 'echo "$0"', json.dumps(METRICS)])
ODD = "layers.*.__x__.<unk>|`"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    (folder / "runs").mkdir()
    (folder / "defaults.yaml").write_text("max_shard_size: 20kB\n")
    command = [CKPTFLOW, "serve", "--source-root", "runs", "--dest-root", "models", "--port", port]
    command += ["--config", "defaults.yaml", "--settle", 0.5, "--sweep", "off", "--limit", 3]
    command += ["--allow-unloadable", "--gate", GATE]
    with process(command, folder / "log", cwd=folder, PREFECT_HOME=str(folder / "home")) as serve:
        wait_for(lambda: f"UI: http://127.0.0.1:{port}" in (folder / "log").read_text())
        api = Api(f"http://127.0.0.1:{port}/api")
        yield SimpleNamespace(
            folder=folder,
            runs=folder / "runs",
            models=folder / "models",
            api=api,
            port=port,
            serve=serve,
        )


@pytest.fixture
def configured(site, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", site.api.url)


@pytest.fixture(scope="module")
def first_export(site, trained):
    """The same event twice, for a checkpoint whose save has not finished yet."""
    source = site.runs / "llama" / "step-2"
    shutil.copytree(trained / "checkpoint", source, ignore=shutil.ignore_patterns(".metadata"))
    for _ in range(2):
        site.api.send({"source": str(source)})
    (waiting, *_) = wait_for(lambda: site.api.runs("llama/step-2", "RUNNING"))
    wait_for(lambda: any("Waiting" in log["message"] for log in site.api.of_run("logs", waiting)))
    shutil.copy(trained / "checkpoint" / ".metadata", source)
    return site.api.ended("llama/step-2", count=2)


def test_a_plain_http_event_ends_in_one_verified_export(cli, site, trained, first_export):
    assert [run["state_type"] for run in first_export] == ["COMPLETED"] * 2
    cli("verify", export := site.models / "llama" / "step-2")
    assert_same(exported(export), under("model.", training.expected(trained)["tensors"]))
    events = wait_for(
        lambda: len(found := site.api.events("checkpoint.published", "step-2")) == 2 and found
    )
    assert sorted(event["status"] for event in events) == ["published", "unchanged"]
    assert [event["metrics"] for event in events] == [METRICS] * 2

    def recorded(kind, field):
        return {item[field] for run in first_export for item in site.api.of_run(kind, run)}

    # The server records tasks and logs in batches, some time after their run has ended.
    tasks = {
        "plan",
        "check",
        "dedup",
        "write model-00001-of-00003.safetensors",
        "verify",
        "publish",
    }
    wait_for(lambda: tasks <= recorded("task_runs", "name"))
    wait_for(lambda: "Selected 21 tensors under model." in recorded("logs", "message"))


def save_diverged(folder):
    return save_dcp({"fine": torch.ones(1), ODD: torch.tensor([float("nan")])}, folder)


def test_a_malformed_payload_and_nan_fail_and_say_why(cli, site, configured):
    save_diverged(site.runs / "diverged")
    site.api.send({"sorce": {"__prefect_kind": "workspace_variable", "variable_name": "x"}})
    assert str(site.runs / "diverged") in cli("notify", site.runs / "diverged").out
    for name, cause in (("malformed", "Did you mean source?"), ("diverged", f"NaN or Inf: {ODD}.")):
        (run,) = site.api.ended(name)
        assert run["state_type"] == "FAILED" and cause in run["state"]["message"]
        assert (
            cause
            in wait_for(lambda name=name: site.api.events("checkpoint.failed", name))[0]["error"]
        )
    assert not (site.models / "diverged").exists()
    log = (site.folder / "log").read_text()
    assert "Did you mean source?" in log and "ckptcore.errors" not in log  # as a traceback would


@pytest.mark.slow
def test_the_ui_shows_the_report_and_literal_names(site, first_export):
    from playwright.sync_api import expect, sync_playwright

    chromium = require(shutil.which("chromium"), "needs chromium on PATH")
    site.api.send({"source": str(save_diverged(site.runs / "odd-names"))})
    site.api.ended("odd-names")
    artifacts = site.api.post("/artifacts/filter", {})
    (report,) = [
        a for a in artifacts if a["key"] == "export-report" and "Published" in a["description"]
    ]
    failure = next(a for a in artifacts if a["key"] == "export-failure" and "NaN" in a["data"])
    ui = f"http://127.0.0.1:{site.port}/v2"
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        expect.set_options(timeout=60_000)
        page.goto(f"{ui}/artifacts/artifact/{report['id']}")
        expect(page.get_by_text("Selected 21 tensors under model.").first).to_be_visible()
        picture = page.get_by_alt_text("Source ranks and output files")
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") == 800
        page.goto(f"{ui}/artifacts/artifact/{failure['id']}")
        expect(page.get_by_text(f"These tensors hold NaN or Inf: {ODD}.").first).to_be_visible()
        (run,) = [a for a in artifacts if "run-llama-" in str(a["key"])]
        page.goto(f"{ui}/artifacts/artifact/{run['id']}")
        row = page.get_by_role("row").filter(has_text="step-2")
        assert row.get_by_role("cell").nth(1).inner_text() == "exported, latest"
        assert row.get_by_role("cell").all_inner_texts()[2:4] == ["1.25", "2"]
        plot = page.get_by_alt_text("Metrics over steps")
        assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") == 800
    schema = json.dumps(site.api.deployment("convert")["parameter_openapi_schema"])
    assert "Cast the weights to bf16, fp16 or fp32." in schema


def test_notify_retries_sends_credentials_and_fails_loudly(cli, site, monkeypatch):
    with Proxy(site.api.url) as proxy:
        faults = iter([503, "drop"])
        proxy.fault = lambda *_: next(faults, None)
        monkeypatch.setenv("PREFECT_API_URL", f"{proxy.url}/api")
        monkeypatch.setenv("PREFECT_API_KEY", "key")
        notify("../outside")
        assert proxy.log[-1][3]["Authorization"] == "Bearer key"
        proxy.fault = lambda *_: 401
        assert "PREFECT_API_AUTH_STRING" in cli("notify", "x", code=5).err
        monkeypatch.setenv("PREFECT_API_AUTH_STRING", "me:pw")
        monkeypatch.setenv("PREFECT_API_URL", f"{proxy.url}/api/nowhere")
        proxy.fault = lambda *_: None
        assert "HTTP 404" in cli("notify", "x", code=5).err
        assert proxy.log[-1][3]["Authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"
    with pytest.raises(NotifyError, match="did not reach"):
        notify("x", timeout=0.5)
    assert "outside the source root" in site.api.ended("outside")[0]["state"]["message"]


@pytest.mark.slow
def test_a_schedule_fires_the_sweep_and_the_audit_finds_damage(cli, site):
    runs, models = site.folder / "swept", site.folder / "swept-models"
    for name in ("a/step-9", "a/step-10", "bad/step-1", "c/step-1", "c/step-2"):
        save_dcp(weights(), runs / name)
    flip_bit(runs / "bad/step-1/__0_0.distcp", weights()["layer0.weight"])
    (runs / "c/step-2/.metadata").unlink()
    other = {
        "source_root": str(runs),
        "dest_root": str(models),
        "settle_seconds": 0,
        "newest_only": True,
        "allow_unloadable": True,
    }
    sweep = site.api.deployment("sweep")["id"]
    once = {
        "rrule": time.strftime(
            "DTSTART:%Y%m%dT%H%M%SZ\nRRULE:FREQ=DAILY", time.gmtime(time.time() + 18)
        )
    }
    site.api.post(
        f"/deployments/{sweep}/schedules", [{"schedule": once, "parameters": {"site": other}}]
    )
    (run,) = site.api.ended("sweep ")
    assert run["auto_scheduled"] and run["state_name"] == "CompletedWithFailures"
    found = sorted(str(path.parent.relative_to(models)) for path in models.rglob("ckptflow.json"))
    assert found == ["a/step-10", "c/step-1"]
    cli("verify", models / "a/step-10")

    flip_bit(models / "c/step-1/model.safetensors", weights()["layer1.weight"])
    for flow in ("sweep", "audit"):
        parameters = {"site": other | {"newest_only": False}}
        site.api.post(
            f"/deployments/{site.api.deployment(flow)['id']}/create_flow_run",
            {"parameters": parameters},
        )
    site.api.ended("sweep ", count=2)
    assert (models / "a/step-9/ckptflow.json").exists()
    assert len(site.api.ended("convert bad/step-1")) == 1
    (audit,) = site.api.ended("audit ")
    assert (
        audit["state_type"] == "FAILED"
        and "Damaged exports: c/step-1." in audit["state"]["message"]
    )


def test_convert_as_a_subflow(configured, tmp_path, out):
    training.llama().save_pretrained(tmp_path / "in")
    call = f"\nprint(release({str(tmp_path / 'in')!r}, {str(out)!r}))"
    (script := tmp_path / "release.py").write_text(block_with("def release") + call)
    assert subprocess.check_output([sys.executable, script], text=True) == f"{out}\n"
    assert {tensor.dtype for tensor in exported(out).values()} == {torch.bfloat16}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return save_dcp(weights(count=4, shape=(4096, 1024)), tmp_path_factory.mktemp("large"))


SMALL_SLABS = ("--max-shard-size", "20MB", "--workers", "1", "--memory", "3MiB")


@pytest.mark.slow
def test_dask_with_a_worker_killed_mid_write(cli, configured, site, large, tmp_path, out):
    address, mark = f"tcp://127.0.0.1:{(port := free_port())}", tmp_path / "mark"
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", 1, "--no-nanny", *quiet]
    with contextlib.ExitStack() as stack:

        def start(command, log):
            return stack.enter_context(process(command, tmp_path / log))

        start([BIN / "dask", "scheduler", "--port", port, *quiet], "scheduler")
        doomed = start(stalling.command(mark, 2**22, "dask", *worker), "workers")
        start([BIN / "dask", *worker], "workers")
        wait_for(lambda: (tmp_path / "workers").read_text().count("Registered to") == 2)
        flow = start([CKPTFLOW, "convert", large, out, "--dask", address, *SMALL_SLABS], "flow")
        wait_for(mark.exists)
        doomed.kill()
        assert flow.wait(180) == 0, (tmp_path / "flow").read_text()
        wide("llama").save_pretrained(llama := tmp_path / "llama")
        fp8 = ("--quantize", "fp8-block", "--max-shard-size", "200kB", "--json")
        command = [CKPTFLOW, "convert", llama, tmp_path / "fp8", "--dask", address, *fp8]
        spread = json.loads(subprocess.check_output(command))
    alone = cli("convert", llama, tmp_path / "fp8-local", "--direct", *fp8).json
    assert digests(tmp_path / "fp8") == digests(tmp_path / "fp8-local")
    assert len(digests(tmp_path / "fp8")) > 1
    errors = [each["quantization"]["relative_error"] for each in (spread, alone)]
    assert errors[0] == pytest.approx(errors[1]) and errors[0] > 0
    cli("convert", large, tmp_path / "local", "--direct", *SMALL_SLABS)
    assert len(digests(out)) == 4 and digests(out, "*") == digests(tmp_path / "local", "*")


@pytest.mark.slow
def test_sigterm_stops_a_flows_writers_and_a_killed_run_does_not_stay_running(
    configured, site, large, tmp_path, out
):
    for number in (signal.SIGTERM, signal.SIGKILL):
        (source := tmp_path / number.name).symlink_to(large)
        mark = tmp_path / f"{number.name}.mark"
        command = stalling.command(
            mark, 2**22, "ckptflow.cli", "convert", source, out, *SMALL_SLABS
        )
        with process(command, tmp_path / "log") as child:
            wait_for(mark.exists)
            writes = len(mark.read_text().split())
            child.send_signal(number)
            assert child.wait(60) in (-signal.SIGKILL, 128 + signal.SIGTERM)
        assert len(mark.read_text().split()) <= writes + 1 and not out.exists()
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert site.api.runs("SIGTERM", "CRASHED") and site.api.runs("SIGKILL", "RUNNING")
    subprocess.run([CKPTFLOW, "convert", large, out], check=True)
    assert site.api.runs("SIGKILL", "CRASHED")


@pytest.mark.slow
def test_the_server_crashes_a_run_whose_heartbeat_stops(configured, site):
    script = """
import os, time
from datetime import timedelta
from prefect import flow, tags
from ckptflow.service import watchdog

watchdog.AUTOMATION = "the same, but impatient"
watchdog.watch_heartbeats(timedelta(seconds=10), may_shorten=True)
time.sleep(3)
with tags("ckptflow"):
    flow(lambda: (time.sleep(3), os._exit(0)), name="zombie", flow_run_name="zombie")()
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    try:
        assert site.api.ended("zombie")[0]["state_type"] == "CRASHED"
    finally:
        (impatient,) = [
            a for a in site.api.post("/automations/filter", {}) if "impatient" in a["name"]
        ]
        site.api.post(f"/automations/{impatient['id']}", None, "DELETE")


def test_cancel_in_the_ui_stops_the_writers(site):
    (source := site.runs / "endless").mkdir()
    size = 2**33  # a sparse file, and a slow cast: it is still at work when the cancel comes
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    with (source / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + size)
    job = {
        "source": str(source),
        "dest": str(site.models / "endless"),
        "dtype": "fp16",
        "workers": 1,
    }
    job["average"] = [str(source)] * 20
    created = f"/deployments/{site.api.deployment('convert')['id']}/create_flow_run"
    run = site.api.post(created, {"parameters": {"job": job}})

    def progress():
        shown = [a for a in site.api.of_run("artifacts", run) if a["key"] == "export-progress"]
        return shown and "write" in shown[0]["description"] and shown[0]["data"]

    assert wait_for(progress) < 80
    site.api.post(f"/flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})
    assert site.api.ended("runs/endless")[0]["state_type"] == "CANCELLED"
    wait_for(lambda: not list(site.models.glob("*endless*")))  # the process tidied up itself


def test_sigterm_stops_all_that_serve_started(site):
    children = psutil.Process(site.serve.pid).children(recursive=True)
    site.serve.terminate()
    assert site.serve.wait(90) == 0
    assert children and not psutil.wait_procs(children, 10)[1] and not is_listening(site.port)


@pytest.mark.slow
def test_the_work_pool_deployments(cli, site, tmp_path, monkeypatch):
    """On the stopped service's database, which spares the migrations."""
    site.serve.terminate()
    site.serve.wait(90)
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}/api")
    monkeypatch.setenv("PREFECT_HOME", str(site.folder / "home"))
    monkeypatch.setenv("PREFECT_API_URL", api.url)
    script = block_with("prefect deploy", "sh").replace("/data", str(tmp_path))
    *setup, worker = script.replace("start", "start --install-policy never").splitlines()
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    (tmp_path / "deployments").symlink_to(ROOT / "deployments")

    def deployed():
        return {d["entrypoint"].replace(":", "."): d for d in api.post("/deployments/filter", {})}

    with own_server(port):
        served = deployed()
        for old in served.values():
            api.post(f"/deployments/{old['id']}", None, "DELETE")
        subprocess.run(["sh", "-ec", "\n".join(setup)], check=True, cwd=tmp_path, input=b"")
        pooled = deployed()
        assert pooled.keys() == served.keys() and all(d["work_pool_name"] for d in pooled.values())
        (model := training.llama()).save_pretrained(tmp_path / "runs" / "pooled")
        notify(tmp_path / "runs" / "pooled", name="named", options={"dtype": "bf16"})
        # A worker ends by SIGINT, and would inherit that a background pytest ignores it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with process(worker.split(), tmp_path / "log", cwd=tmp_path):
            assert api.ended("export pooled")[0]["state_type"] == "COMPLETED"
    assert_same(exported(tmp_path / "models" / "named"), model.bfloat16().state_dict())
