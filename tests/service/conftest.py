import shlex
from types import SimpleNamespace

import pytest

from ckptflow.service.servers import api_address, free_port, own_server
from tests.support.servers import Api


@pytest.fixture(scope="session")
def running_server(tmp_path_factory):
    """Somebody else's server, with CSRF protection, which outlives each `serve` that joins it."""
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PREFECT_SERVER_CSRF_PROTECTION_ENABLED", "true")
        patch.setenv("PREFECT_API_URL", api_address(port))
        with own_server(port):
            patch.undo()
            yield Api(api_address(port))


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", running_server.url)
    running_server.get_csrf_token()
    return running_server


@pytest.fixture
def gate(tmp_path):
    """A gate that holds its run for as long as the file `hold` is there."""
    hold, holding = tmp_path / "hold", tmp_path / "holding"
    hold.touch()
    script = f"touch {holding}; while [ -e {hold} ]; do sleep 0.1; done"
    return SimpleNamespace(command=shlex.join(["sh", "-c", script]), hold=hold, holding=holding)
