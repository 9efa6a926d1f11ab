"""Checks names and shapes against the class that transformers or diffusers builds.

The class is built in a child process, which runs `empty_model.py`.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptcore.errors import SourceError, VerificationError
from ckptcore.models.check.judge import judge
from ckptcore.models.check.request import OTHER_CONFIG, Basis, CheckRequest, CheckResult, Mismatches
from ckptcore.models.config.restate import is_of_diffusers
from ckptcore.models.names.pretrained import OLD_BUFFERS, OLD_ENDINGS
from ckptcore.report import Message

_PATIENCE_SECONDS = 600  # the largest models take under one minute
_IDLE_SECONDS = 30  # the child takes seconds to start, so it waits for a sweep's next export
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def check_by_class(request: CheckRequest, raise_if_stopped: Callable[[], None]) -> CheckResult:
    """Raises if the export is refused, or if the check should have run and could not."""
    name = request.class_name
    library: Basis = "diffusers" if is_of_diffusers(request.config) else "transformers"
    if absent := [package for package in (library, "torch") if find_spec(package) is None]:
        reply: dict[str, Any] = {"not_installed": f"{absent[0]} is not installed"}
    else:
        reply = _child.ask(_question(request, library), raise_if_stopped)
    if "not_installed" in reply:
        cause = f"The names and shapes of this {name} are unchecked: {reply['not_installed']}."
        remedy = f"To have them checked, install a {library} that can build this class."
        return CheckResult(warnings=[Message(cause, "" if request.is_custom else remedy)])
    if "rejected" in reply:
        cause = f"{library} cannot build {name} from config.json: {reply['rejected']}."
        if not (request.is_lenient or request.is_custom):
            raise SourceError(cause, f"Correct the value with --set. {OTHER_CONFIG}")
        return CheckResult(loads=None if request.is_custom else False, warnings=[Message(cause)])
    if "failed" in reply:
        raise VerificationError(
            f"The check of this {name} could not run: {reply['failed']}.",
            f"See that the machine has memory to spare, and that {library} can be imported.",
        )
    found = [_mismatches(**fields) for fields in reply["mismatches"]]
    return judge(request, library, found[0], found[-1], {})


def _question(request: CheckRequest, library: str) -> dict[str, Any]:
    return request.model_dump(include={"config", "class_name"}) | {
        "library": library,
        "models": [each.model_dump() for each in (request.whole, request.written) if each],
        "old_endings": OLD_ENDINGS,
        "old_buffers": OLD_BUFFERS,
    }


def _mismatches(misshapen: dict[str, Any], **fields: Any) -> Mismatches:
    pairs = {name: (tuple(found), tuple(wanted)) for name, (found, wanted) in misshapen.items()}
    return Mismatches(misshapen=pairs, **fields)


class _Child:
    """The child process, which answers one request at a time. It ends when it has been idle."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._idle: threading.Timer | None = None

    def ask(self, request: object, raise_if_stopped: Callable[[], None]) -> Any:
        with self._lock, ThreadPoolExecutor(1) as talker:
            if self._idle:
                self._idle.cancel()
            process = self._running()
            reply = talker.submit(_exchange, process, json.dumps(request).encode() + b"\n")
            deadline = time.monotonic() + _PATIENCE_SECONDS
            try:
                while not wait([reply], 0.1).done and time.monotonic() < deadline:
                    raise_if_stopped()
            finally:
                if not reply.done():
                    self.end()
            self._idle = threading.Timer(_IDLE_SECONDS, self._end_when_idle)
            self._idle.daemon = True
            self._idle.start()
            return json.loads(reply.result() or b'{"failed": "its process gave no answer"}')

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("empty_model.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        return self._process

    def _end_when_idle(self) -> None:
        with self._lock:
            self.end()

    def end(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()


def _exchange(process: "subprocess.Popen[bytes]", line: bytes) -> bytes:
    """Send one line and return the answer, which is empty if the process has ended."""
    assert process.stdin and process.stdout
    try:
        process.stdin.write(line)
        process.stdin.flush()
    except BrokenPipeError:
        return b""
    reply: bytes = process.stdout.readline()
    return reply if reply.endswith(b"\n") else b""


_child = _Child()
atexit.register(_child.end)
