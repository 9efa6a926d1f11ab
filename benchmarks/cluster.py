"""A Dask cluster on loopback."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckptflow.service.servers import free_port
from tests.support.servers import BIN, process, wait_for

QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def cluster(workers):
    """Yields the address, and a function for the scheduler's CPU seconds since it was ready."""
    import psutil

    address = f"tcp://127.0.0.1:{(port := free_port())}"
    worker = [BIN / "dask", "worker", address, "--nthreads", 1, "--no-nanny", *QUIET]
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        command = [BIN / "dask", "scheduler", "--port", port, *QUIET]
        scheduler = psutil.Process(stack.enter_context(process(command, log)).pid)
        for _ in range(workers):
            stack.enter_context(process(worker, log))
        wait_for(lambda: log.read_text().count("Registered to") == workers)
        before = sum(scheduler.cpu_times()[:2])
        yield address, lambda: sum(scheduler.cpu_times()[:2]) - before
