"""gate: the user's own command has the last word on a verified export.

The command gets a local folder, a time limit, and the chance to report metrics: a JSON object on
the last line of its standard output.
"""

import json
import logging
import math
import os
import selectors
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from ckptcore.containers import manifest
from ckptcore.containers.layout import TensorBytes
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.errors import GateError, OptionError, StorageError, redact, some
from ckptcore.storage import store, urls
from ckptcore.tensors.checksums import Blob
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import pool_for
from ckptcore.workspace.staged_manifest import write_manifest

log = logging.getLogger(__name__)

URL_VARIABLE = "CKPTFLOW_EXPORT_URL"  # where the export really lies, which may be an object store
_KEPT_BYTES = 16_000  # of the command's output, from the end
_LONGEST_METRICS_LINE = 1_000_000
_POLL_SECONDS = 0.2


class GateResult(NamedTuple):
    """What a gate that passed has printed. `output` is None if the gate did not have to run."""

    output: str | None
    metrics: dict[str, float]


class _Ending(NamedTuple):
    exit_code: int | None  # None if the time limit ended the command
    output: str  # the end of standard output and standard error together
    last_line: bytes  # of standard output alone


def require_program(command: str) -> None:
    if not shutil.which(program := shlex.split(command)[0]):
        raise OptionError(
            f"The gate {program} is no program on the path, and no executable file.",
            "No shell runs it, so write `python check.py` or `sh -c '...'`.",
        )


def mark(command: str) -> str:
    """Return the hash by which a manifest names its gate. The command itself may hold a secret."""
    return xxh3_64_hexdigest(os.fsencode(command))


def gate(workspace: Workspace, is_published: bool) -> GateResult:
    """Run the job's gate, unless the export is published and has passed this gate before."""
    with pool_for(workspace) as pool:
        job = workspace.plan().job
        assert job.gate
        url = workspace.dest if is_published else workspace.export
        found = manifest.require(url)
        if is_published and found.get("gate") == mark(job.gate):
            return GateResult(None, found.get("metrics", {}))
        with _local_folder(url, found, pool) as folder:
            before = _files(url) | _files(folder)
            ending = _run([*shlex.split(job.gate), folder], url, job.gate_timeout, pool)
            changed = sorted({name for name, *_ in before ^ (_files(url) | _files(folder))})
        _refuse_failure(ending, workspace.dest, job.gate_timeout)
        if changed:
            raise GateError(
                f"The gate has changed {some(changed)}.",
                "Let it only read the export, and write elsewhere.",
                ending.output,
            )
        metrics = _parse_metrics(ending.last_line)
        if metrics and not is_published:
            found["metrics"] = found.get("metrics", {}) | metrics
            write_manifest(workspace, manifest.dump(found), pool)
    log.info("The gate has passed it")
    return GateResult(ending.output, metrics)


def _refuse_failure(ending: _Ending, dest: str, seconds: int) -> None:
    code, output = ending.exit_code, ending.output
    if code is None:
        raise GateError(
            f"The gate did not finish with {dest} in {seconds} s, and was ended.",
            "If it needs longer, raise --gate-timeout.",
            output,
        )
    if code:
        how = f"exit code {code}" if code > 0 else f"signal {-code}"
        last = output.rpartition("\n")[2][-300:] or "it printed nothing"
        raise GateError(f"The gate refused {dest} with {how}: {last}", output=output)


@contextmanager
def _local_folder(url: str, found: manifest.Manifest, pool: WorkerPool) -> Iterator[str]:
    """Yield the export's folder, or a temporary copy of an export on an object store."""
    if urls.is_local(url):
        yield url
        return
    files = store(url).stat_all(urls.join(url, name) for name in (*found["files"], manifest.NAME))
    with tempfile.TemporaryDirectory(prefix="ckptflow-gate-") as scratch:
        needed, free = sum(file.size for file in files.values()), shutil.disk_usage(scratch).free
        if needed > free:
            raise StorageError(
                f"The gate needs a local copy of {format_size(needed)}, and the disk of "
                f"{urls.parent(scratch)} has {format_size(free)} free.",
                "Set TMPDIR to a folder on a larger disk.",
            )
        folder = urls.join(scratch, "export")
        for file in files.values():
            path = folder + file.url.removeprefix(url)
            os.makedirs(urls.parent(path), exist_ok=True)
            with pool.create(path, file.size, scratch) as sink:
                stream([TensorBytes.copy(file.url, Blob(file.url, 0, file.size))], pool, sink)
        yield folder


def _files(folder: str) -> set[tuple[str, int, float]]:
    found = store(folder).walk(folder)
    return {(entry.url.removeprefix(f"{folder}/"), entry.size, entry.modified) for entry in found}


def _run(command: list[str], url: str, seconds: int, pool: WorkerPool) -> _Ending:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, URL_VARIABLE: url},
            process_group=0,
        )
    except OSError as error:
        raise OptionError(f"The gate {command[0]} cannot be run: {error}") from error
    with process:
        try:
            return _follow(process, time.monotonic() + seconds, pool)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _follow(process: "subprocess.Popen[bytes]", deadline: float, pool: WorkerPool) -> _Ending:
    """Collect the end of the process's output until it exits or the deadline passes."""
    assert process.stdout and process.stderr
    both = stdout = b""
    exit_code = None
    with selectors.DefaultSelector() as pipes:
        for pipe in (process.stdout, process.stderr):
            pipes.register(pipe, selectors.EVENT_READ)
        while exit_code is None and time.monotonic() < deadline:
            pool.raise_if_stopped()
            exit_code = process.poll()  # first, so that the last read sees all of the output
            # A child of the gate may keep the pipes open, so no read waits for their end.
            ready = pipes.select(_POLL_SECONDS if exit_code is None else 0)
            for key, _ in sorted(ready, key=lambda each: each[0].fileobj is process.stderr):
                if not (data := os.read(key.fd, _LONGEST_METRICS_LINE)):
                    pipes.unregister(key.fileobj)
                both = (both + data)[-_KEPT_BYTES:]
                if key.fileobj is process.stdout:
                    stdout = (stdout + data)[-_LONGEST_METRICS_LINE:]
    output = redact("\n".join(both.decode(errors="replace").strip().splitlines()))
    return _Ending(exit_code, output, (stdout.strip().splitlines() or [b""])[-1])


def _parse_metrics(line: bytes) -> dict[str, float]:
    """Return the finite numbers of a JSON object. Any other line has no metrics."""
    with suppress(ValueError, RecursionError):
        if isinstance(printed := json.loads(line, parse_int=float), dict):
            numbers = {name: value for name, value in printed.items() if isinstance(value, float)}
            return {name: value for name, value in numbers.items() if math.isfinite(value)}
    return {}
