"""One error per kind of fault. Each carries the exit code of the command line."""

import difflib
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ckptcore.text import one_line

T = TypeVar("T")

_USERINFO = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)[^/\s]*@")  # Azure's is a container
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of any URL in it."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text))


class CkptError(Exception):
    """Base of every error that ckptcore raises on purpose: one line, without credentials.

    Attributes:
        cause: What is wrong, in whole sentences. The cause never tells the user what to do.
        remedy: What the user can do about it. Empty if the cause says all.
    """

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause, self.remedy = one_line(redact(cause)), one_line(redact(remedy))
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


class OptionError(CkptError):
    """The job asks for something that cannot be done."""

    exit_code = 2


class SourceError(CkptError):
    """The source is damaged, incomplete or unsupported."""

    exit_code = 3


class IncompleteError(SourceError):
    """A source file is missing, short or changing: the trainer may still be saving."""


class VerificationError(CkptError):
    """The export is not what it should be."""

    exit_code = 4


class GateError(VerificationError):
    """The user's own check has refused the export."""

    def __init__(self, cause: str, remedy: str = "", output: str = "") -> None:
        super().__init__(cause, remedy)
        self.output = output


class StorageError(CkptError):
    """Storage failed, or the destination is taken."""

    exit_code = 5


class TakenError(StorageError):
    """The destination holds something else than this job's export."""


class BusyError(StorageError):
    """Another live run holds the destination."""


class Stopped(CkptError):
    """The run was told to stop."""

    exit_code = 130


class Unsupported(Exception):
    """For a parser to raise inside `parsing`: the file may be intact, but is not read."""


_SHAPE_FAULTS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame `what` when its content does not have the structure that the block expects.

    Only for blocks that take a file's content apart: around any other, a bug of ours would pass
    for a damaged file.
    """
    try:
        yield
    except Unsupported as error:
        raise SourceError(f"{what} is not supported: {error}.") from error
    except _SHAPE_FAULTS as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise SourceError(
            f"{what} is damaged or of an unsupported layout ({cause}).",
            "Restore it from another copy.",
        ) from error


def expect(value: object, kind: type[T]) -> T:
    """`value`, which a file says is a `kind`. For use inside `parsing`."""
    if not isinstance(value, kind):
        raise TypeError(f"found a {type(value).__name__} in place of a {kind.__name__}")
    return value


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Put `subject`, such as a tensor's name, in front of our errors from the block."""
    try:
        yield
    except Stopped:
        raise
    except CkptError as error:
        raise type(error)(f"{subject}: {error.cause}", error.remedy) from error


@contextmanager
def storage_faults() -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Storage failed: {str(error).rstrip('.')}.",
            "Mend the cause and run the same command again.",
        ) from error
    except MemoryError:
        raise StorageError(
            "Memory ran out. Beside its buffers, a job needs memory for each shard it exports.",
            "Select fewer tensors, or run the job on a machine with more memory.",
        ) from None


def some(names: Iterable[object], limit: int = 8) -> str:
    """The first few of `names`, for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
