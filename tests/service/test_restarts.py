"""`serve` is stopped and started again, and its runs are cancelled, on a server that goes on."""

import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from ckptflow.client import NotifyError, notify
from tests.support import training
from tests.support.servers import CKPTFLOW, process, wait_for
from tests.support.tensors import assert_same, exported

pytestmark = pytest.mark.slow


@pytest.fixture
def site(server, tmp_path):
    runs, models, log = tmp_path / "runs", tmp_path / "models", tmp_path / "log"
    runs.mkdir()
    log.touch()

    @contextmanager
    def serve(*flags):
        command = [CKPTFLOW, "serve", "--source-root", runs, "--dest-root", models, "--settle", 0]
        before = log.read_text().count("UI: ")
        with process([*command, *flags], log) as child:
            wait_for(
                lambda: log.read_text().count("UI: ") > before or child.poll() is not None, 300
            )
            assert child.poll() is None, log.read_text()
            yield child

    def save(name, seed=0):
        (model := training.llama(seed)).save_pretrained(runs / name)
        return model.state_dict()

    yield SimpleNamespace(runs=runs, models=models, log=log, serve=serve, save=save)
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_the_sweep_goes_on_after_a_restart_and_an_operators_pause_stays(server, site, number):
    with site.serve("--sweep", 4) as serve:
        server.post(f"/deployments/{server.deployment('convert')['id']}/pause_deployment", {})
        serve.send_signal(number)
        serve.wait(60)
    with site.serve("--sweep", 4):
        time.sleep(9)  # so that no sweep is left that was scheduled before the stop
        want = site.save("run/step-1")
        wait_for((site.models / "run/step-1").exists, 60)
        paused = {flow: server.deployment(flow)["paused"] for flow in ("sweep", "audit", "convert")}
    server.post(f"/deployments/{server.deployment('convert')['id']}/resume_deployment", {})
    assert paused == {"sweep": False, "audit": False, "convert": True}
    assert_same(exported(site.models / "run/step-1"), want)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_run_from_before_a_restart_takes_the_new_settings(server, site, gate, number):
    names = [f"{number.name}/step-{step}" for step in (1, 2)]
    for name in names:
        site.save(name)
    with site.serve("--sweep", "off", "--gate", gate.command) as serve:
        notify(site.runs / names[0])
        wait_for(gate.holding.exists)
        serve.send_signal(number)
        serve.wait(60)
    gate.hold.unlink()
    notify(site.runs / names[1])
    wait_for(lambda: names[1] in str(server.runs("", "SCHEDULED")))
    with site.serve("--sweep", "off", "--gate", "sh -c 'echo the new gate; exit 1'"):
        ended = [wait_for(lambda n=n: server.runs(n, "COMPLETED", "FAILED"))[0] for n in names]
    assert all("the new gate" in (run["state"]["message"] or "") for run in ended)
    assert not list(site.models.glob("*/step-*"))


def test_a_cancelled_save_stays_unpublished_until_it_is_asked_for(server, site, gate):
    def cancel(name, state):
        wait_for(gate.holding.exists)
        (run,) = server.runs(name, "RUNNING")
        server.post(f"/flow_runs/{run['id']}/set_state", {"state": {"type": state}})

    with site.serve("--sweep", "off", "--gate", gate.command):
        site.save("swept/step-1")
        sweep = server.start("sweep")
        cancel("convert swept/step-1", "CANCELLED")  # as the UI ends a run without a deployment
        gate.hold.unlink()
        server.wait_for_end(sweep)
        assert not (site.models / "swept/step-1").exists()

        gate.holding.unlink()
        gate.hold.touch()
        want = site.save("announced/step-1")
        notify(site.runs / "announced/step-1")
        cancel("announced/step-1", "CANCELLING")
        wait_for(lambda: server.runs("announced/step-1", "CANCELLED"))
        gate.hold.unlink()
        assert "2 cancelled" in server.wait_for_end(server.start("sweep"))["state"]["message"]
        assert not list(site.models.glob("*/step-*"))

        assert_same(exported(notify(site.runs / "announced/step-1", wait=True)), want)
        want = site.save("swept/step-1", seed=1)
        server.wait_for_end(server.start("sweep"))
        assert_same(exported(site.models / "swept/step-1"), want)


def test_an_export_that_does_not_load_fails_until_its_config_arrives(server, site):
    want = site.save("bare/step-1")
    config = (site.runs / "bare/step-1/config.json").rename(site.runs / "config.away")
    with site.serve("--sweep", "off"):
        with pytest.raises(NotifyError, match=r"config\.json") as failure:
            notify(site.runs / "bare/step-1", "named", wait=True)
        assert failure.value.exit_code == 3 and not (site.models / "named").exists()
        wait_for(lambda: server.events("checkpoint.failed", "bare/step-1"))
        assert not server.events("checkpoint.published", "bare/step-1")
        config.rename(site.runs / "bare/config.json")
        server.wait_for_end(server.start("sweep"))
    assert_same(exported(site.models / "named"), want)


def test_a_start_resumes_what_an_older_serve_paused_and_not_what_an_operator_turned_off(
    server, site
):
    flows = ("convert", "on-training-finished", "sweep", "audit")

    def trigger():
        (found,) = [
            a for a in server.post("/automations/filter", {}) if "__automation" in a["name"]
        ]
        return found

    def turn(is_on):
        sweep = server.deployment("sweep")
        schedule = f"/deployments/{sweep['id']}/schedules/{sweep['schedules'][0]['id']}"
        server.post(schedule, {"active": is_on}, "PATCH")
        server.post(f"/automations/{trigger()['id']}", {"enabled": is_on}, "PATCH")

    with site.serve():
        turn(False)
    for flow in flows:
        stopped = {"paused": True, "version": "a hash of the flow"}
        server.post(f"/deployments/{server.deployment(flow)['id']}", stopped, "PATCH")
    with site.serve():
        are_on = [server.deployment(f)["schedules"][0]["active"] for f in ("sweep", "audit")]
        are_on.append(trigger()["enabled"])
        turn(True)
    assert are_on == [False, True, False]
    assert not any(server.deployment(flow)["paused"] for flow in flows)
