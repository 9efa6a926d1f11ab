"""Calls a function in a child process, which keeps torch and transformers out of the converter.

The child has no access to the Hub, so it cannot fetch code. It sees no GPU unless the call asks for
one, so a library does not choose GPU kernels for tensors on the CPU. A stop kills it at once.
Importing torch takes seconds, so a child waits a while for the next call.
"""

import atexit
import logging
import os
import pickle
import pkgutil
import select
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptcore.errors import CkptError

_IDLE_SECONDS = 30
_POLL_SECONDS = 0.1
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"


class ChildFailed(Exception):
    """The function raised an error that is no `CkptError`, or its process died."""


def call(
    function: str,
    *arguments: object,
    raise_if_stopped: Callable[[], None],
    answer: Callable[[Any], object] = lambda question: None,
    needs_gpu: bool = False,
) -> Any:
    """Return the result of `function`, which is given as `module:name`.

    `answer` replies to each `ask_parent` that the function makes meanwhile.
    """
    child = (None if needs_gpu else _take_idle()) or _Child(needs_gpu)
    try:
        tag, content = child.exchange((function, arguments), raise_if_stopped)
        while tag == "question":
            tag, content = child.exchange(answer(content), raise_if_stopped)
    except BaseException:
        child.end()
        raise
    if needs_gpu:  # whatever runs next, such as a gate, may need the GPU's memory
        child.end()
    else:
        _keep_idle(child)
    if tag == "error":
        raise content
    return content


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class _Channel:
    """Pickles over a socket. Both ends are ckptflow's own processes."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._file = end, end.makefile("rwb")

    def send(self, message: object) -> None:
        pickle.dump(message, self._file, protocol=5)  # which does not copy an array's bytes
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        self.socket.close()


class _Child:
    def __init__(self, has_gpu: bool) -> None:
        self.timer = threading.Timer(0, self.end)
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, Path(__file__).parents[2]],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | _OFFLINE | ({} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        self._channel = _Channel(ours)

    def exchange(self, message: object, raise_if_stopped: Callable[[], None]) -> Any:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        try:
            self._channel.send(message)
            while not poller.poll(_POLL_SECONDS * 1000):
                raise_if_stopped()
            return self._channel.receive()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChildFailed("its process gave no answer") from error

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._channel.close()


_idle: list[_Child] = []
_idle_lock = threading.Lock()


def _take_idle() -> _Child | None:
    with _idle_lock:
        for child in _idle:
            if child.process.poll() is None:
                _idle.remove(child)
                child.timer.cancel()
                return child
    return None


def _keep_idle(child: _Child) -> None:
    child.timer = threading.Timer(_IDLE_SECONDS, _end_if_idle, [child])
    child.timer.daemon = True
    child.timer.start()
    with _idle_lock:
        _idle.append(child)


def _end_if_idle(child: _Child) -> None:
    with _idle_lock:
        if child in _idle:
            _idle.remove(child)
            child.end()


@atexit.register
def end_idle() -> None:
    for child in list(_idle):
        _end_if_idle(child)


_parent: _Channel  # set in the child alone


def ask_parent(question: object) -> Any:
    """In the child: return what the caller's `answer` says to `question`."""
    _parent.send(("question", question))
    return _parent.receive()


def serve() -> None:
    """The child's program: run one call after another, until the parent has gone."""
    global _parent
    _parent = _Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library's prompt must not read the channel
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    while True:
        function, arguments = _parent.receive()
        try:
            reply = "result", pkgutil.resolve_name(function)(*arguments)
        except CkptError as error:
            reply = "error", error
        except Exception as error:
            reply = "error", ChildFailed(brief(error))
        _parent.send(reply)
