"""The error that quantizing has caused, computed from the sums in each file's receipt."""

from collections.abc import Iterable
from functools import reduce

from pydantic import Field

from ckptcore.tensors.kernels import Sums
from ckptcore.workspace.plan_store import Frozen
from ckptcore.workspace.receipts import (
    Receipt,
)

_WORST = 5


class Rounding(Frozen):
    """The error of quantizing. A relative error is the change's norm over the weights' norm."""

    tensors: int
    relative_error: float
    worst: dict[str, float] = Field(description="The tensors with the largest relative errors.")
    change_kept: float | None = Field(
        None, description="If rounding was stochastic, the share of the fine-tune that is left."
    )

    def __str__(self) -> str:
        name, error = next(iter(self.worst.items()))
        kept = "" if self.change_kept is None else f"; {self.change_kept:.0%} of the change is left"
        return (
            f"relative error {self.relative_error:.2%} over {self.tensors} tensors; "
            f"the worst is {name}, with {error:.2%}{kept}"
        )


def rounding_of(receipts: Iterable[Receipt]) -> Rounding | None:
    sums = {name: each for receipt in receipts for name, each in receipt.sums.items()}
    if not sums:
        return None
    worst = sorted(sums, key=lambda name: (-sums[name].relative_error, name))[:_WORST]
    total = reduce(Sums.plus, sums.values())
    return Rounding(
        tensors=len(sums),
        relative_error=round(total.relative_error, 6),
        worst={name: round(sums[name].relative_error, 6) for name in worst},
        change_kept=round(total.kept / total.change, 4) if total.change else None,
    )
