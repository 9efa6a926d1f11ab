"""The numbers that shapes are made of, read from a config and checked once."""

from collections.abc import Mapping
from math import prod

from ckptcore.checkpoint.config import ABSENT, Config, lookup
from ckptcore.errors import SourceError
from ckptcore.models.data import Data, Several

Sizes = Mapping[str, int]


class Size(Data):
    """How one size is read from a config.

    The first of the keys `key` that the config has gives the size. If the config has none of them,
    or has null, the size is a `product`, a `sum` or a `quotient` of other sizes and numbers, or
    else 0. A `switch` is true or false in the config, and 1 or 0 here. A size that `counts` is the
    length of a list or a text there.
    """

    key: Several = ()
    switch: bool = False
    counts: bool = False
    product: tuple[str | int, ...] = ()
    sum: tuple[str | int, ...] = ()
    quotient: tuple[str | int, str | int] | None = None


def resolve(sizes: Mapping[str, Size], config: Config, defaults: Config) -> dict[str, int]:
    """Every size. `defaults` are the values that transformers gives the keys that are absent."""
    known: dict[str, int] = {}

    def value(term: str | int) -> int:
        if isinstance(term, int):
            return term
        if term not in known:
            stated = _stated(sizes[term], config, defaults)
            known[term] = worked_out(sizes[term]) if stated is None else stated
        return known[term]

    def worked_out(size: Size) -> int:
        if size.quotient:
            dividend, divisor = map(value, size.quotient)
            return dividend // divisor if divisor else 0
        return prod(map(value, size.product)) if size.product else sum(map(value, size.sum))

    return {name: value(name) for name in sizes}


def _stated(size: Size, config: Config, defaults: Config) -> int | None:
    given = ((key, lookup(config, key, ABSENT)) for key in size.key)
    assumed = ((key, defaults.get(key, ABSENT)) for key in size.key)
    if size.counts:  # of such keys a config may have one that is null, beside one that is not
        given = (pair for pair in given if pair[1] is not None)
    key, value = next((pair for pair in (*given, *assumed) if pair[1] is not ABSENT), ("", None))
    if value is None:
        return None
    if size.counts and isinstance(value, list | str):
        return len(value)
    if type(value) is not (bool if size.switch else int) or value < 0:
        kind = "true or false" if size.switch else "a whole number"
        raise SourceError(f"config.json must give {key} as {kind}, not {value!r}.")
    return int(value)
