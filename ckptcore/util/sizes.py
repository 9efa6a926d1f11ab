"""Byte counts as people write and read them."""

import re
from decimal import Decimal

from ckptcore.errors import Invalid

KiB, MiB, GiB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i)?)?(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """Parse a size. As in transformers, `5GB` is decimal and `5 GiB` is binary. Case is ignored."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        remedy = "A comma is ambiguous: use a point, or no separator." if "," in text else ""
        raise Invalid(f"{text!r} is no size such as 5GB, 5 GiB or 500mb.", remedy)
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"
