"""What the stages leave for one another in the staging area, and where."""

import json
from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict, Field, computed_field

from ckptcore.containers.layout import Role, Section
from ckptcore.errors import IncompleteError, Stopped
from ckptcore.formats.pinning import at_commits
from ckptcore.job.options import Job
from ckptcore.models.check.request import Basis, CheckRequest, CheckResult
from ckptcore.report import Message
from ckptcore.storage import read_bytes, read_lines, store, urls
from ckptcore.storage.base import Entry, Store
from ckptcore.workspace import plan_codec
from ckptcore.workspace.receipts import RECEIPTS, flat_name

FILES_AT_ONCE = 4  # the files share the pool; several files hide the wait for a flush


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class PlannedFile(Frozen):
    name: str
    size: int
    role: Role
    tensors: int
    from_ranks: dict[int, int] = Field({}, description="Bytes by the source's rank or group.")


class Summary(Frozen):
    """What a job will do, for people."""

    source: str
    format: str
    ranks: int
    ranks_per_group: int = Field(1, description="Source ranks that `from_ranks` counts as one.")
    dest: str
    to: str
    names: str = Field(description="The naming of the model's tensors.")
    checked: Basis = Field(description="What its names and shapes were held against.")
    loads: bool | None = Field(description="Whether it loads as a model; None if that is unknown.")
    tensors: int
    files: list[PlannedFile]
    notes: list[str]
    messages: list[Message] = Field(description="The warnings, each as a cause and a remedy.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return list(map(str, self.messages))

    def with_check(self, result: CheckResult | None) -> "Summary":
        if result is None:
            return self
        messages = [*self.messages, *result.warnings]
        update = {"checked": result.checked, "loads": result.loads, "messages": messages}
        return self.model_copy(update=update)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def weight_files(self) -> list[str]:
        return [file.name for file in self.files if file.role is Role.WEIGHTS]


class FoundReference(Frozen):
    """The output that a trainer has recorded beside a checkpoint."""

    url: str
    checkpoint_url: str = Field(description="The checkpoint beside which it lies.")
    skip_reason: str = Field(description="Why it does not apply to the job; empty if it does.")


class Plan(Frozen):
    job: Job
    commits: dict[str, str]
    fingerprint: str
    inputs: list[Entry]
    summary: Summary
    adapters: tuple[str, ...] = Field(description="Digests of the adapters that are merged.")
    reference: FoundReference | None
    needs_byte_check: bool = Field(
        description="Only its bytes can show that `dest` is this export."
    )

    @property
    def pinned_job(self) -> Job:
        """The job as it reads, with each model of the Hub at one commit."""
        return at_commits(self.job, self.commits)

    def touched_inputs(self) -> list[str]:
        """The files that may have changed, or only their mode. Raises if one surely has."""
        by_store: dict[Store, list[str]] = {}
        for entry in self.inputs:
            by_store.setdefault(store(entry.url), []).append(entry.url)
        present = {
            u: e for place, files in by_store.items() for u, e in place.stat_all(files).items()
        }
        touched = []
        for before in self.inputs:
            if (now := present.get(before.url)) is None:
                raise changed_during_run(before.url, "was removed")
            if (now.size, now.stamp) != (before.size, before.stamp):
                if (now.size, now.modified) != (before.size, before.modified):
                    raise changed_during_run(before.url)
                touched.append(before.url)
        return touched


def changed_during_run(url: str, how: str = "changed") -> IncompleteError:
    return IncompleteError(
        f"{url} {how} during the run, so the export could mix two saves. Nothing was published.",
        "Run it again once the checkpoint is at rest.",
    )


class Workspace(Frozen):
    """All that a task needs besides a file name: the plan's address, and its own budget."""

    dest: str
    folder: str = Field(description="Named after the loose fingerprint: two jobs never mix.")
    fingerprint: str
    held_back: tuple[str, ...] | None = Field(
        None, description="If weights go straight to the destination: the files that do not."
    )
    uploads_early: bool = Field(
        False, description="Whether a written file goes to the Hub at once."
    )
    workers: int | None
    memory: int
    remote: bool
    check_finite: bool
    reads_once: bool  # so that the source can leave the page cache to the export

    @property
    def export(self) -> str:
        return urls.join(self.folder, "export")

    def is_in_place(self, file: str) -> bool:
        return self.held_back is not None and file not in self.held_back

    def url(self, file: str) -> str:
        """Where a file of the export is written."""
        return urls.join(self.dest if self.is_in_place(file) else self.export, file)

    @property
    def drafts(self) -> str:
        return urls.join(self.folder, "drafts")

    @property
    def receipts(self) -> str:
        return urls.join(self.folder, RECEIPTS)

    @property
    def running(self) -> str:
        """Exists while the run is on. Workers on other machines stop when it goes."""
        return urls.join(self.folder, "running")

    @property
    def duplicates(self) -> str:
        return self.in_plan("duplicates.jsonl")

    def in_plan(self, name: str = "") -> str:
        return urls.join(self.folder, "plan", name).rstrip("/")

    def layout(self, file: str) -> str:
        return self.in_plan(f"{flat_name(file)}.layout")

    def plan(self) -> Plan:
        data = read_bytes(self.in_plan("plan.json"))
        if data is None:
            raise Stopped(f"The run that was writing {self.dest} has ended.")
        return Plan.model_validate(json.loads(data))

    def check_request(self) -> CheckRequest | None:
        data = read_bytes(self.in_plan("check.json"))
        return CheckRequest.model_validate(json.loads(data)) if data else None

    def leave_check_request(self, request: CheckRequest | None) -> None:
        data = plan_codec.line(request.model_dump()) if request else b""
        store(self.folder).write_bytes(self.in_plan("check.json"), data)

    def sections(self, file: str) -> tuple[int, Iterator[Section]]:
        """A file's size, and its sections as a stream."""
        lines = read_lines(self.layout(file))
        return int(next(lines)), map(plan_codec.load_section, lines)
