"""The error that quantizing has caused, computed from the sums in each file's receipt."""

from collections.abc import Iterable
from functools import reduce

from pydantic import Field

from ckptcore.tensors.kernels import Squares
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

    def __str__(self) -> str:
        name, error = next(iter(self.worst.items()))
        return (
            f"relative error {self.relative_error:.2%} over {self.tensors} tensors; "
            f"the worst is {name}, with {error:.2%}"
        )


def rounding_of(receipts: Iterable[Receipt]) -> Rounding | None:
    squares = {name: each for receipt in receipts for name, each in receipt.squares.items()}
    if not squares:
        return None
    worst = sorted(squares, key=lambda name: (-squares[name].relative_error, name))[:_WORST]
    return Rounding(
        tensors=len(squares),
        relative_error=round(reduce(Squares.plus, squares.values()).relative_error, 6),
        worst={name: round(squares[name].relative_error, 6) for name in worst},
    )
