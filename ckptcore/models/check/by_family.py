"""Compares names and shapes with a family's file, which needs neither torch nor transformers."""

from ckptcore.checkpoint.names import skeleton
from ckptcore.models.architecture import Architecture
from ckptcore.models.check.request import Mismatches, Shapes


def compare_with_family(architecture: Architecture, found: Shapes) -> Mismatches:
    """`found` has today's published names."""
    wanted, have, packed = architecture.shapes or {}, found.shapes, set(found.packed)
    present = set(have)
    for copy, kept in architecture.ties.copies.items():
        present |= {copy, kept} if present & {copy, kept} else set()
    surplus = [n for n in have if n not in wanted and not architecture.pretrained.is_ignored(n)]
    kinds = set(map(skeleton, wanted)) if surplus else set()
    return Mismatches(
        missing=[name for name in wanted if name not in present],
        misshapen={
            name: (have[name], shape)
            for name, shape in wanted.items()
            if have.get(name, shape) != shape and name not in packed
        },
        surplus=[name for name in surplus if not architecture.is_extra_layer(name)],
        beyond=[n for n in surplus if skeleton(n) in kinds and not architecture.is_extra_layer(n)],
        unused=[],
        total=len(wanted),
    )
