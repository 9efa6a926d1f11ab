"""`ckptflow serve`: a server if none is configured, the deployments, and a runner for them."""

import multiprocessing.forkserver
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from uuid import UUID

from ckptcore.errors import OptionError, redact
from ckptcore.evaluation.scores import read_text
from ckptcore.publishing.mlflow_registry import require_mlflow
from ckptcore.stages.gate import require_program
from ckptcore.storage import urls
from ckptcore.storage.folder import Inputs
from ckptflow.client.api import Api
from ckptflow.client.settings import api_setting
from ckptflow.intake.site import Site
from ckptflow.service import servers
from ckptflow.service.launch import check_reachable, server_faults

READY = "Listening for training.finished"


def serve(site: Site, schedules: dict[str, str | None], host: str, port: int, limit: int) -> None:
    """Serve until Ctrl-C, SIGTERM or the server's end, and then stop every child process."""
    site = site.absolute()
    if urls.is_local(site.sources) and not os.path.isdir(site.sources):
        raise OptionError(f"The source root {site.sources} does not exist, or is not a folder.")
    if site.sources == site.exports:
        raise OptionError("The two roots are the same folder.", "Give another --dest-root.")
    if limit < 1:
        raise OptionError(f"With --limit {limit} nothing would run.", "Give at least 1.")
    if site.defaults.gate:
        require_program(site.defaults.gate)
    elif site.keep_best and not site.defaults.runs_model:
        raise OptionError(
            "--keep-best ranks exports by a metric, and nothing gives one.", "Add --text or --gate."
        )
    if site.defaults.register_as:
        require_mlflow()
    if text := site.defaults.absolute().text:
        read_text(text, Inputs())
    servers.quiet_defaults()
    configured = api_setting("url")
    if configured and host != servers.HOST:
        raise OptionError(
            "--host is for a server of our own, and PREFECT_API_URL names another.",
            "Leave one of them out.",
        )
    if not configured:
        servers.require_protection(host)
    os.environ["PREFECT_API_URL"] = configured or servers.api_address(port, host)
    os.environ["PREFECT_UI_URL"] = Api().ui  # for the links that Prefect logs
    with suppress(KeyboardInterrupt), ExitStack() as started:
        with servers.importing():
            from ckptflow.service import deployments, watchdog
            from ckptflow.tasks.reporting.logs import forward_logs

        forward_logs()
        wanted = deployments.define(site, schedules)
        _start_forkserver()
        server = None if configured else started.enter_context(servers.own_server(port, host))
        with server_faults():
            check_reachable()
            watchdog.watch_heartbeats(watchdog.heartbeat_patience(), may_shorten=True)
            entry_points = deployments.register(wanted)
        site.write_down()
        print(redact(f"{READY}: {site.sources} -> {site.exports}"))
        is_everywhere = host in ("0.0.0.0", "::")
        url = servers.api_address(port, socket.gethostname()) if is_everywhere else Api().url
        print(f"For trainers: export PREFECT_API_URL={redact(url)}")
        print(f"UI: {Api().ui}", flush=True)
        _run(site, entry_points, limit, lambda: bool(server and server.poll() is not None))


def _start_forkserver() -> None:
    """Start the process that runs are forked from, so that its imports precede the first event."""
    multiprocessing.set_forkserver_preload(["ckptflow.service.preload"])
    os.environ["PYTHONSAFEPATH"] = "1"  # or it imports from the working folder
    multiprocessing.forkserver.ensure_running()
    del os.environ["PYTHONSAFEPATH"]


def _run(
    site: Site, entry_points: dict[UUID, str], limit: int, has_server_ended: Callable[[], bool]
) -> None:
    from prefect.settings import temporary_settings

    from ckptflow.service.runner import Runner
    from ckptflow.tasks.prefect_internals import shared_client

    runner = Runner(site, entry_points, limit)
    # The runner tries again by itself, and must notice a server that hangs.
    impatient: Any = {"client.max_retries": 0, "api.request_timeout": 15}
    with temporary_settings(impatient), shared_client():
        try:
            runner.run(has_server_ended)
        finally:
            runner.stop()
