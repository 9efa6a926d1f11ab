"""What a conversion returns."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from ckptcore.stages.dedup import Savings
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.write import Written
from ckptcore.workspace.plan_store import Summary
from ckptcore.workspace.run import Run


class Result(Summary):
    """`status` is `unchanged` if the destination was this export already, and `planned` if dry."""

    status: Literal["published", "unchanged", "planned"]
    verified: str | None = None  # the level
    kept: int = 0  # weight files that an earlier run had finished
    savings: Savings = Field(default_factory=Savings)
    seconds: dict[str, float] = Field({}, description="By stage.")

    @staticmethod
    def of(
        run: Run,
        planned: PlanReceipt,
        savings: Savings | None = None,
        written: Sequence[Written] = (),
    ) -> "Result":
        return Result(
            **dict(planned.summary),
            status="unchanged" if planned.is_published else "published",
            verified=run.job.verify,
            kept=sum(file.kept for file in written),
            savings=savings or Savings(),
            seconds=run.seconds,
        )

    def public(self) -> dict[str, Any]:
        """What `--json` prints and events carry."""
        fields = self.model_dump(mode="json", exclude={"files", "ranks_per_group"})
        files = [file.model_dump(include={"name", "size", "tensors"}) for file in self.files]
        return fields | {"size": self.size, "files": files}
