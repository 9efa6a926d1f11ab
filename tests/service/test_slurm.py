"""`--dask slurm` against a real Slurm cluster of one node."""

import signal
import subprocess

import pytest

from tests.support import slurm
from tests.support.servers import CKPTFLOW, process, wait_for
from tests.support.tensors import assert_same, exported, require, save_dcp, weights

pytestmark = pytest.mark.slow

FOUR_FILES = ("--max-shard-size", "100kB")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require(slurm.can_run(), "needs Slurm's daemons, and the right to run `unshare --uts`")
    with slurm.slurm(tmp_path_factory.mktemp("slurm")) as environment:
        yield environment


@pytest.fixture
def setting(cluster, server, tmp_path, monkeypatch):
    """Sets a key under `jobqueue.slurm`."""

    def set_key(key, value):
        monkeypatch.setenv(f"DASK_JOBQUEUE__SLURM__{key.upper()}", str(value))

    monkeypatch.setenv("SLURM_CONF", cluster["SLURM_CONF"])
    set_key("cores", 1)
    set_key("shared_temp_directory", tmp_path / "shared")
    set_key("scheduler_options", {"host": "127.0.0.1"})
    set_key("worker_extra_args", ["--host", "127.0.0.1"])
    return set_key


@pytest.fixture
def command(tmp_path, out):
    source = save_dcp(weights(count=4, shape=(128, 128)), tmp_path / "step")
    return [CKPTFLOW, "convert", source, out, "--dask", "slurm", *FOUR_FILES]


def queued():
    return subprocess.check_output(["squeue", "-ho", "%A", "-t", "pending,running"]).split()


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_jobs_write_the_files_and_are_gone_afterwards(setting, command, tmp_path, out):
    done = run(command)
    assert done.returncode == 0, done.stderr
    assert_same(exported(out), weights(count=4, shape=(128, 128)))
    assert len(list(out.glob("*.safetensors"))) == 4
    assert not queued() and not list((tmp_path / "shared").iterdir())


def test_the_files_are_tasks_of_a_server_that_the_nodes_can_reach(
    setting, command, server, monkeypatch
):
    monkeypatch.setenv("PREFECT_API_URL", server.url.replace("127.0.0.1", "127.1"))
    done = run(command)
    assert done.returncode == 0, done.stderr
    flow_run = {"id": done.stderr.split("flow-run/")[1].split()[0]}
    wait_for(lambda: sum("write" in t["name"] for t in server.of_run("task_runs", flow_run)) == 4)


def test_a_refusal_by_sbatch_is_quoted(setting, command, out):
    setting("queue", "no-such-queue")
    done = run(command)
    assert done.returncode == 2 and "invalid partition" in done.stderr.lower()
    assert not out.exists()


def test_jobs_that_die_end_the_run_and_keep_their_logs(setting, command, tmp_path, out):
    setting("python", "/no/python")
    done = run(command)
    assert done.returncode and "ended without finishing a file" in done.stderr
    assert any("/no/python" in log.read_text() for log in tmp_path.glob("shared/*/*.err"))
    assert not out.exists()


def test_a_stop_cancels_the_waiting_jobs(setting, command, tmp_path):
    setting("queue", "closed")
    with process(command, tmp_path / "log") as child:
        wait_for(lambda: len(queued()) == 2)
        child.send_signal(signal.SIGTERM)
        assert child.wait(60) == 128 + signal.SIGTERM
    assert not queued()
