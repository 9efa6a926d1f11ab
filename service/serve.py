"""`ckptflow serve`: a server if none is configured, the deployments, and a runner for them."""

import asyncio
import os
from contextlib import ExitStack, suppress

from ckptcore.errors import OptionError, redact
from ckptcore.storage import urls
from ckptflow.client.settings import api_setting
from ckptflow.service import servers
from ckptflow.service.launch import check_reachable, ui_address
from ckptflow.tasks.intake.site import Site

READY = "Listening for training.finished"


def serve(site: Site, sweep: str, audit: str, port: int, limit: int) -> None:
    """Runs until Ctrl-C or SIGTERM, and then stops all that it started."""
    site = site.absolute()
    if urls.is_local(site.sources) and not os.path.isdir(site.sources):
        raise OptionError(f"The source root {site.sources} does not exist, or is not a folder.")
    if site.sources == site.exports or limit < 1:
        raise OptionError("The two roots must differ, and --limit must be at least 1.")
    servers.quiet_defaults()
    configured = api_setting("url")
    api = os.environ["PREFECT_API_URL"] = configured or servers.api_address(port)
    with suppress(KeyboardInterrupt), ExitStack() as started:
        from prefect.runner import Runner

        from ckptflow.service import deployments, watchdog

        wanted = deployments.deployments(site, *map(deployments.schedule, (sweep, audit)))
        if not configured:
            started.enter_context(servers.own_server(port))
        check_reachable(api)
        watchdog.crash_dead_runs()
        watchdog.watch_heartbeats()
        # Every second: by default an event would wait up to ten for the next poll.
        runner = Runner(deployments.NAME, query_seconds=1, prefetch_seconds=1, limit=limit)
        for deployment in wanted:
            runner.add_deployment(deployment)
        deployments.wait_until_heard()
        print(redact(f"{READY}: {site.sources} -> {site.exports}"))
        print(f"For trainers: export PREFECT_API_URL={redact(api)}")
        print(f"UI: {ui_address(api)}", flush=True)
        asyncio.run(runner.start())
