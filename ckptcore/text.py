"""Text from files, made safe to show."""

import re

# Controls, line and paragraph breaks, marks that turn the direction, and undecodable bytes.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def one_line(text: str) -> str:
    """With escapes for whatever could begin a line of its own, or steer a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def literal(text: str, in_table: bool = False) -> str:
    """Return Markdown that shows `text` as it is. Bare, `layers.*.__x__` would lose parts."""
    line = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    line = line.replace("|", "\\|") if in_table else line
    return f"{fence} {line} {fence}"
