"""What a conversion returns."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from ckptcore.models.check.request import CheckResult
from ckptcore.stages.dedup import Savings
from ckptcore.stages.evaluate import ModelRun
from ckptcore.stages.gate import GateResult
from ckptcore.stages.plan import PlanReceipt
from ckptcore.stages.reference import ReferenceCheck
from ckptcore.stages.rounding import Rounding
from ckptcore.stages.write import Written
from ckptcore.workspace.plan_store import Summary
from ckptcore.workspace.run import Run

_BASES = {
    "family": "checked with their shapes against its family's file",
    "transformers": "checked with their shapes against its class in transformers",
    "diffusers": "checked with their shapes against its class in diffusers",
    "nothing": "not checked against a config",
}


class Result(Summary):
    """`status` is `unchanged` if the destination was this export already, and `planned` if dry."""

    status: Literal["published", "unchanged", "planned"]
    verified: str | None = None  # the level
    kept: int = 0  # weight files that an earlier run had finished
    savings: Savings = Field(default_factory=Savings)
    quantization: Rounding | None = None  # if this run quantized
    gate: str | None = None  # the end of its output, if this run ran one
    metrics: dict[str, float] = Field({}, description="Of running the model, and the gate's.")
    reference: ReferenceCheck | None = None  # if the trainer has recorded its output
    registered: str | None = None  # the URI of its version in the registry
    seconds: dict[str, float] = Field({}, description="By stage.")
    contents: dict[str, dict[str, Any]] = Field({}, description="If dry, each dtype and shape.")

    @staticmethod
    def of(
        run: Run,
        planned: PlanReceipt,
        model_run: ModelRun,
        gate: GateResult,
        verdict: CheckResult | None = None,
        savings: Savings | None = None,
        written: Sequence[Written] = (),
        rounding: Rounding | None = None,
    ) -> "Result":
        summary = planned.summary.with_check(verdict)
        added = [each for each in model_run.warnings if str(each) not in summary.warnings]
        is_not_run = run.job.verify == "model" and not model_run.is_scored
        return Result(
            **dict(summary) | {"messages": [*summary.messages, *added]},
            status="unchanged" if planned.is_published else "published",
            verified="reload" if is_not_run else run.job.verify,
            kept=sum(file.kept for file in written),
            savings=savings or Savings(),
            quantization=rounding,
            gate=gate.output,
            metrics=model_run.metrics | gate.metrics,
            reference=model_run.reference,
            seconds=run.seconds,
        )

    @property
    def about_model(self) -> str:
        """What was checked, and whether the export loads, in a line."""
        loads = {True: "it loads", False: "it does not load", None: "it is not known to load"}
        return f"{self.names} names, {_BASES[self.checked]}; {loads[self.loads]}"

    def public(self) -> dict[str, Any]:
        """What `--json` prints and events carry."""
        hidden = {"files", "ranks_per_group", "messages", *(() if self.contents else ("contents",))}
        fields = self.model_dump(mode="json", exclude=hidden)
        files = [file.model_dump(include={"name", "size", "tensors"}) for file in self.files]
        return fields | {"size": self.size, "files": files}
