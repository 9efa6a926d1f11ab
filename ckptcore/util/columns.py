"""Columns of a table whose numbers stand for the items of a tuple, such as URLs or names."""

from collections.abc import Hashable
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=Hashable)
Column = tuple[tuple[T, ...], NDArray[Any]]  # the items, and an index into them for each row


def keep_used(items: tuple[T, ...], indices: NDArray[Any]) -> Column[T]:
    """Keep the `items` that `indices` refer to, and return their new indices too."""
    is_used = np.bincount(indices) > 0
    return tuple(compress(items, is_used.tolist())), is_used.cumsum()[indices] - 1


def concatenate(columns: list[Column[T]]) -> Column[T]:
    """Join columns, each with items of its own, into one column."""
    numbers: dict[T, int] = {}
    mappings: dict[tuple[T, ...], NDArray[Any]] = {}  # most tensors lie in the same files
    parts = []
    for items, indices in columns:
        if (mapping := mappings.get(items)) is None:
            new = [numbers.setdefault(item, len(numbers)) for item in items]
            mapping = mappings[items] = np.array(new, np.int64)
        parts.append(mapping[indices])
    return tuple(numbers), np.concatenate(parts)
