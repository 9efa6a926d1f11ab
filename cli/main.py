"""The entry point: run a command, and turn its end into an exit code."""

import gc
import os
import signal
import sys
import traceback
from types import FrameType

from ckptcore.errors import CkptError, GateError, Stopped, redact, storage_faults
from ckptcore.util.interrupts import raise_again_if_dropped
from ckptflow.cli import arguments


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(number: int, frame: FrameType | None) -> None:
    # `timeout` signals a process and then its group. The second signal would break the tidying.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def main(argv: list[str]) -> int:
    try:
        parsed = arguments.parse(argv)
        from ckptflow.cli import commands  # after --help has had its chance

        with storage_faults():
            return commands.run(parsed)
    except CkptError as error:
        return _fail(error, "--json" in argv)
    except KeyboardInterrupt as interrupt:
        stop = Stopped("Stopped.", "The same command resumes, and keeps the finished files.")
        number = signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT
        stop.exit_code = 128 + number
        return _fail(stop, "--json" in argv)


def _fail(error: CkptError, as_json: bool) -> int:
    """Print the error, and return its exit code."""
    from ckptflow.cli import output

    about_gate = {"gate": error.output} if isinstance(error, GateError) else {}
    for line in about_gate.get("gate", "").splitlines():
        output.say(f"gate: {line}")
    output.say(f"Error: {error}" if error.exit_code < 128 else str(error))
    if as_json:
        texts = {"error": str(error), "cause": error.cause, "remedy": error.remedy}
        output.show_json({"status": "failed", **texts, "exit_code": error.exit_code, **about_gate})
    return error.exit_code


def _print_traceback(kind: object, error: BaseException, trace: object) -> None:
    """Print a bug's traceback, without the password of a URL that it may quote."""
    print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def run() -> None:
    # We run our own threads. BLAS would start one more per core, at a cost to every start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would scan every installed package
    gc.set_threshold(200_000)  # imports and plans make many objects, and next to no garbage
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    raise_again_if_dropped(KeyboardInterrupt)
    sys.excepthook = _print_traceback
    code = main(sys.argv[1:])
    if "prefect" in sys.modules:  # its own exit waits for a server that may be gone
        sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # spares the interpreter's exit a walk over all of them
    sys.exit(code)
