"""One error class per kind of fault. Each class carries the exit code of the command line."""

import difflib
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ckptcore.text import one_line

T = TypeVar("T")

# A password may hold any character, so it reaches to the URL's last `@`. pathlib turns `://` into
# `:/`. A colon after the name of a server begins a port, and no password.
_PASSWORD = re.compile(
    r"""
    (?: (?<=://) | (?<=\w:/) )
    (?! (?: [^/\s:@]*\.[^/\s:@]* | localhost | \[[^/\s]*\] ) : [0-9]{1,5} / )
    [^/\s:\[]* :
    (?: \S*@ | (?! [0-9]+\b | \s ) (?: (?!://) [^@\n] )* @ (?:\S*@)? )  # or it has spaces
    """,
    re.VERBOSE,
)
_USER = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)[^/\s]*@")  # Azure has a container there
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def redact(text: str) -> str:
    """Remove the user, the password and the signed query from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER.sub("", _PASSWORD.sub("", text)))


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
    """A parser raises this inside `parsing` for a file that may be intact, but is not read."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class Invalid(ValueError):
    """A value that a user typed is wrong. pydantic collects this error like any `ValueError`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class AccessDenied(PermissionError):
    """A store has refused a request. The remedy names the right that the request needs."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


def remedy_of(error: BaseException | None) -> str:
    """The remedy of an error that may be one of Python's own, which have none."""
    return error.remedy if isinstance(error, Invalid | AccessDenied) else ""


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
    """Report the file `what` as damaged if its content lacks the structure that the block expects.

    Use this only around code that takes a file's content apart. Around other code, a bug in
    ckptflow would be reported as a damaged file.
    """
    try:
        yield
    except Unsupported as error:
        raise SourceError(f"{what} is not supported: {error}.", error.remedy) from error
    except _SHAPE_FAULTS as error:
        cause = f"{type(error).__name__}: {redact(str(error))[:200]}"
        raise SourceError(
            f"{what} is damaged or of an unsupported layout ({cause}).",
            "Restore it from another copy.",
        ) from error


def expect(value: object, kind: type[T]) -> T:
    """Return a `value` from a file if it is a `kind`, and raise otherwise. Use inside `parsing`."""
    if not isinstance(value, kind):
        raise TypeError(f"found a {type(value).__name__} in place of a {kind.__name__}")
    return value


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Put `subject`, such as a tensor's name, before the cause of a `CkptError` in the block."""
    try:
        yield
    except Stopped:
        raise
    except CkptError as error:
        raise type(error)(f"{subject}: {error.cause}", error.remedy) from error


@contextmanager
def storage_faults() -> Iterator[None]:
    """Turn an `OSError` or a `MemoryError` in the block into a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Storage failed: {str(error).rstrip('.')}.",
            remedy_of(error) or "Mend the cause and run the same command again.",
        ) from error
    except MemoryError:
        raise StorageError(
            "Memory ran out. Beside its buffers, a job needs memory for each shard it exports.",
            "Select fewer tensors, or run the job on a machine with more memory.",
        ) from None


def some(names: Iterable[object], limit: int = 8) -> str:
    """List the first few of `names` for a message, and count the rest."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def suggestion(word: str, known: Iterable[str]) -> str:
    """Ask whether the nearest of the `known` words was meant. Empty if no word is near."""
    words = list(known)
    longer = [each for each in words if len(word) > 2 and each.startswith(word)]
    close = difflib.get_close_matches(word, longer or words, n=1, cutoff=0 if longer else 0.6)
    return f" Did you mean {close[0]}?" if close else ""
