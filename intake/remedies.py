"""Remedies for the users of the service, who have events and files in place of flags."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptcore.errors import CkptError, TakenError
from ckptcore.job.options import Options
from ckptcore.report import Message
from ckptcore.stages.result import Result

FLAGS_ARE_KEYS = (
    "In the service, a flag is a key of the run's ckptflow.yaml or of the event's `options`, "
    "unless only the operator may set it."
)
_FOR_A_TAKEN_NAME = (
    "Send the event with another `name`, or delete that folder. `serve --refresh` replaces an "
    "export whose own source or options have changed."
)


@contextmanager
def service_remedies() -> Iterator[None]:
    """Give each error that leaves the block a remedy that a user of the service can follow."""
    try:
        yield
    except TakenError as error:
        error.remedy = _FOR_A_TAKEN_NAME
        raise
    except CkptError as error:
        error.remedy = _explain_flags(error.remedy)
        raise


def with_service_remedies(result: Result) -> Result:
    """Return the result with warnings that a user of the service can follow."""
    messages = [Message(cause, _explain_flags(remedy)) for cause, remedy in result.messages]
    return result.model_copy(update={"messages": messages})


def _explain_flags(remedy: str) -> str:
    flags = (f"--{name.replace('_', '-')}" for name in Options.model_fields)
    needs_explaining = any(flag in remedy for flag in flags) and FLAGS_ARE_KEYS not in remedy
    return f"{remedy} {FLAGS_ARE_KEYS}" if needs_explaining else remedy
