"""gate: the user's own command has the last word on a verified export."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from xxhash import xxh3_64_hexdigest

from ckptcore.containers import manifest
from ckptcore.errors import GateError, OptionError, redact, some
from ckptcore.storage import store
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)

_KEPT_BYTES = 16_000  # of its output, from the end


def require_program(command: str) -> None:
    if not shutil.which(program := shlex.split(command)[0]):
        raise OptionError(
            f"The gate {program} is no program on the path, and no executable file. No shell runs "
            "it, so write `python check.py` or `sh -c '...'`."
        )


def mark(command: str) -> str:
    """What a manifest says of the gate that passed it. The command itself may hold a secret."""
    return xxh3_64_hexdigest(os.fsencode(command))


def gate(workspace: Workspace, is_published: bool) -> str | None:
    """Returns the command's output; nothing, if this very gate had passed the export before."""
    with pool_for(workspace) as pool:
        command = workspace.plan().job.gate
        assert command
        folder = workspace.dest if is_published else workspace.export
        if is_published and manifest.require(folder).get("gate") == mark(command):
            return None
        before = _files(folder)
        code, output = _run([*shlex.split(command), folder], pool.raise_if_stopped)
        if code:
            how = f"exit code {code}" if code > 0 else f"signal {-code}"
            last = output.rpartition("\n")[2][-300:] or "it printed nothing"
            raise GateError(f"The gate refused {workspace.dest} with {how}: {last}", output=output)
        if changed := sorted({name for name, *_ in before ^ _files(folder)}):
            raise GateError(
                f"The gate may only read, but has changed {some(changed)}.", output=output
            )
    log.info("The gate has passed it")
    return output


def _files(folder: str) -> set[tuple[str, int, float]]:
    found = store(folder).walk(folder)
    return {(entry.url.removeprefix(f"{folder}/"), entry.size, entry.modified) for entry in found}


def _run(command: list[str], raise_if_stopped: Callable[[], None]) -> tuple[int, str]:
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        except OSError as error:
            raise OptionError(f"The gate {command[0]} cannot be run: {error}") from error
        try:
            while process.poll() is None:
                raise_if_stopped()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        return process.returncode, _tail(output)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return redact("\n".join(file.read().decode(errors="replace").strip().splitlines()))
