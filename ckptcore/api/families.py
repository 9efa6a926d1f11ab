"""`ckptflow families`: which trainers' names each family has, from the data files."""

from typing import Any

from ckptcore.formats import registry
from ckptcore.models.family import family_of, model_types


def list_families() -> dict[str, Any]:
    """One rule serves both directions, so a naming that a family has is read and written."""
    namings = sorted(registry.namings())
    families = {name: family for name in model_types() if (family := family_of(name))}
    return {
        "namings": namings,
        "families": {
            name: {each: ["read", "write"] if each in family.namings else [] for each in namings}
            for name, family in families.items()
        },
    }
