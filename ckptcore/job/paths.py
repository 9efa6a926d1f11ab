"""Which options name a path. Trainers import this, so it needs the standard library alone."""

import math

ONE_PATH = (
    "file_map",
    "assets",
    "run_folder",
    "base",
    "sharding",
    "reference_logits",
    "source_names",
    "text",
)
SEVERAL_PATHS = ("diff", "lora")
MAY_BE_HUB = ("assets", "base")


def split_weight(text: str) -> tuple[str, float]:
    """`PATH[:WEIGHT]`. A path that itself ends in a colon and a number needs a final slash."""
    path, _, tail = text.rpartition(":")
    try:
        weight = float(tail) if path else None
    except ValueError:
        weight = None
    if weight is not None and not (math.isfinite(weight) and weight > 0):
        raise ValueError(f"the weight in {text!r} must be above 0")
    return (text, 1.0) if weight is None else (path, weight)
