"""What a job tells its user beside its result: notes and warnings."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ckptcore.errors import redact


class Message(NamedTuple):
    """A warning. As in an error, the cause says what is wrong, and the remedy what to do."""

    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


@dataclass
class Report:
    """Collects a job's notes and warnings, each once and without credentials.

    A note says what the job did. A warning is for what no file could settle.
    """

    notes: list[str] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)

    def note(self, text: str) -> None:
        if (note := redact(text)) not in self.notes:
            self.notes.append(note)

    def warn(self, cause: str, remedy: str = "") -> None:
        if (message := Message(redact(cause), redact(remedy))) not in self.warnings:
            self.warnings.append(message)

    def extend(self, other: "Report") -> None:
        for note in other.notes:
            self.note(note)
        for message in other.warnings:
            self.warn(*message)
