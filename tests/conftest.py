import json
import os
from typing import NamedTuple

import pytest
from hypothesis import settings

from ckptflow.cli.main import main

# No test sends anything beyond loopback, or uses the developer's own Prefect server.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # it would ask Google what kind of bucket it is
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    GLOO_SOCKET_IFNAME="lo",
    DS_ACCELERATOR="cpu",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def warnings(self):
        """Standard error also has progress lines, if a stage takes long."""
        return [line for line in self.err.splitlines() if line.startswith("Warning")]


@pytest.fixture(scope="session", autouse=True)
def private_prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture
def cli(capsys):
    """The command line in this process. `code` is its exit code, or those that it may have."""

    def run(*arguments, code=0):
        capsys.readouterr()
        outcome = Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert outcome.code in (code if isinstance(code, tuple) else (code,)), outcome.err
        return outcome

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(cli, out):
    """`convert --direct` into `out`. A refused one must leave nothing there or beside it."""

    def run(source, *options, code=0, dest=out):
        existed = dest.exists()
        outcome = cli("convert", source, dest, "--direct", *options, code=code)
        if code in (2, 3, 4):
            assert dest.exists() == existed
            assert not dest.with_name(f".{dest.name}.ckptflow").exists()
        return outcome

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """An FSDP2 run with AdamW on three ranks, as `checkpoint/` and `expected.pt`."""
    from tests.support import ranks, training

    folder = tmp_path_factory.mktemp("trained")
    ranks.run(training.train_and_save, 3, folder)
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The folder of a published model."""
    from huggingface_hub import snapshot_download

    from tests.support.models import SMOLLM
    from tests.support.tensors import require

    files = ["*.json", "merges.txt", "model.safetensors"]
    try:
        return snapshot_download(SMOLLM, allow_patterns=files, ignore_patterns=["*/*"])
    except OSError as error:
        require(None, f"needs to download {SMOLLM}: {error}")
