"""`ckptflow families`: which trainers' names each family has, from the data files."""

from typing import Any, get_args

from ckptcore.formats import registry
from ckptcore.job.formats import TARGETS
from ckptcore.job.options import NamesOption
from ckptcore.models.family import family_of, model_types


def list_families() -> dict[str, Any]:
    namings = sorted(registry.namings())
    families = {name: family for name in model_types() if (family := family_of(name))}
    return {
        "namings": namings,
        "families": {
            name: {each: _directions(each) if each in family.namings else [] for each in namings}
            for name, family in families.items()
        },
    }


def _directions(naming: str) -> list[str]:
    """One rule serves both directions, so a naming is written if an option can ask for it."""
    written = {*get_args(NamesOption), *(target.names for target in TARGETS.values())}
    return ["read", "write"] if naming in written else ["read"]
