"""Checks a claim against the class that transformers builds for it, in a child process."""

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

from ckptcore.models.check.judge import CheckRequest, CheckResult, Mismatches, judge
from ckptcore.models.names.pretrained import OLD_BUFFERS, OLD_ENDINGS

_PATIENCE_SECONDS = 600  # the largest models take under one minute
_IDLE_SECONDS = 30  # it takes seconds to start, so a sweep's next export finds it running
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


def ask_transformers(claim: CheckRequest, raise_if_stopped: Callable[[], None]) -> CheckResult:
    """Raises if the claim is refused."""
    models = [claim.whole, *filter(None, [claim.written])]
    if find_spec("transformers") is None:
        reply: dict[str, Any] = {"unable": "transformers is not installed (see the `hf` extra)"}
    else:
        request = claim.model_dump(include={"config", "class_name"})
        request["models"] = [shapes.model_dump() for shapes in models]
        request |= {"old_endings": OLD_ENDINGS, "old_buffers": OLD_BUFFERS}
        reply = _child.ask(request, raise_if_stopped)
    if reply.get("is_rejected"):
        warning = (
            f"transformers cannot build {claim.class_name} from config.json: {reply['unable']}"
        )
        return CheckResult(loads=False, warnings=[warning])
    if "unable" in reply:
        warning = (
            f"The names and shapes of this {claim.class_name} are unchecked: {reply['unable']}."
        )
        return CheckResult(warnings=[warning])
    faults = [_faults(**fields) for fields in reply["faults"]]
    return judge(claim, "transformers", faults[0], faults[-1], {})


def _faults(misshapen: dict[str, Any], **fields: Any) -> Mismatches:
    pairs = {name: (tuple(found), tuple(wanted)) for name, (found, wanted) in misshapen.items()}
    return Mismatches(misshapen=pairs, **fields)


class _Child:
    """Answers one request at a time, and ends when it has been idle or this process ends."""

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
            return json.loads(reply.result() or b'{"unable": "transformers gave no answer"}')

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
    """Nothing, if the process has ended."""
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
