"""`python -m ckptflow.service.server_process HOST PORT`: a server that ends with its parent."""

import os
import signal
import sys
import threading
import time

import uvicorn

from ckptflow.service.servers import importing

_GRACE_SECONDS = 3


def _end_with_parent() -> None:
    """End the server when standard input closes, as it does even if the parent gets `kill -9`."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with importing():
        from ckptflow.tasks.prefect_internals import server_app
    uvicorn.run(
        server_app(is_ephemeral=False),
        host=sys.argv[1],
        port=int(sys.argv[2]),
        timeout_graceful_shutdown=_GRACE_SECONDS,
        access_log=False,
    )
