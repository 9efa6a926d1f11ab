"""Prefect's temporary server on a thread of this process, with no more than one run needs.

Prefect would start it as a second process, which imports everything again and outlives a `kill -9`.
"""

import fcntl
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from ckptflow.client.settings import EMBEDDED, prefect_home, setting
from ckptflow.service.servers import HOST, api_address, importing, wait_until_ready

# The server only records: nobody watches it, and an automation's action would not get to run.
_LEAN = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # which imports every integration
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
}
_USED_ROUTES = ("/flows", "/flow_runs", "/artifacts", "/logs", "/events", "/csrf-token", "/admin")


@contextmanager
def embedded_server() -> Iterator[None]:
    """Run the server while the block lasts. Call this before anything imports Prefect."""
    listener = socket.create_server((HOST, 0))
    os.environ["PREFECT_API_URL"] = api_address(listener.getsockname()[1])
    os.environ[EMBEDDED] = "1"
    for name, value in _LEAN.items():
        os.environ.setdefault(name, value)
    with _migrating_once():
        server = _server()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until_ready(lambda: server.started, thread.is_alive, "The embedded Prefect server")
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(10)


def _server() -> Any:
    with importing():
        import uvicorn

        from ckptflow.tasks.prefect_internals import server_app

        app = server_app(is_ephemeral=True, first_routes=_USED_ROUTES)
    return uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))


@contextmanager
def _migrating_once() -> Iterator[None]:
    """Let one start at a time migrate the SQLite file, and let later starts skip that."""
    prefect_home().mkdir(parents=True, exist_ok=True)
    with (prefect_home() / "ckptflow-start.lock").open("a+") as note:
        with suppress(OSError):
            fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if (database := _database()) and note.read() == database:
            os.environ.setdefault("PREFECT_SERVER_DATABASE_MIGRATE_ON_START", "false")
        yield
        note.truncate(0)
        note.write(_database())


def _database() -> str:
    """Identify the default database and Prefect's version. Empty for any other database."""
    file = prefect_home() / "prefect.db"
    is_other = any(setting(part, "database", "connection_url") for part in ("api", "server"))
    if is_other or not file.exists() or not file.stat().st_size:
        return ""
    return f"{version('prefect')} {file.stat().st_ino}"
