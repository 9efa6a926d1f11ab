"""The entry point: run a command, and turn its end into an exit code."""

import gc
import json
import os
import signal
import sys
from types import FrameType

from ckptcore.errors import CkptError, GateError, storage_faults
from ckptflow.cli import arguments


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def main(argv: list[str]) -> int:
    try:
        parsed = arguments.parse(argv)
        from ckptflow.cli import commands  # after --help has had its chance

        with storage_faults():
            return commands.run(parsed)
    except GateError as error:
        return _fail(str(error), error.exit_code, argv, gate=error.output)
    except CkptError as error:
        return _fail(str(error), error.exit_code, argv)
    except KeyboardInterrupt as stop:
        code = 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
        return _fail("Stopped. The same command resumes, and keeps the finished files.", code, argv)


def _fail(message: str, code: int, argv: list[str], gate: str | None = None) -> int:
    from ckptflow.cli.output import say

    for line in (gate or "").splitlines():
        say(f"gate: {line}")
    say(f"Error: {message}" if code < 128 else message)
    if "--json" in argv:
        about_gate = {} if gate is None else {"gate": gate}
        print(json.dumps({"status": "failed", "error": message, "exit_code": code} | about_gate))
    return code


def run() -> None:
    # We run our own threads. BLAS would start one more per core, at a cost to every start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would scan every installed package
    gc.set_threshold(50_000)  # imports and plans make many objects, and next to no garbage
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    code = main(sys.argv[1:])
    if "prefect" in sys.modules:  # its own exit waits for a server that may be gone
        sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # spares the interpreter's exit a walk over all of them
    sys.exit(code)
