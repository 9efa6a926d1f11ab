"""What each `--to` means for the other options. The module in `targets/` lays out its files.

This lies apart from those modules so that a job can be checked without importing them.
"""

from typing import Literal, NamedTuple


class TargetOptions(NamedTuple):
    """
    Attributes:
        select: The default of `--select`.
        names: The default of `--names`, when the model is selected.
        takes: Those options that it takes and others may not.
        is_pretrained: Whether `from_pretrained` is what loads it.
        needs_config: Whether a config.json is made of a params.json, which it has no place for.
        read_as: The source that reads it back, if that has another name.
    """

    select: str
    names: str
    takes: tuple[str, ...]
    is_pretrained: bool = False
    needs_config: bool = False
    read_as: str | None = None

    @property
    def has_own_names(self) -> bool:
        """Whether the format stores every model under a trainer's names."""
        return self.names not in ("published", "stored")


TargetName = Literal["hf", "peft", "dcp", "meta", "megatron", "colossal"]
TARGETS: dict[TargetName, TargetOptions] = {
    "hf": TargetOptions("model", "published", ("file_map", "quantize"), is_pretrained=True),
    "peft": TargetOptions("model", "published", (), read_as="hf"),
    "dcp": TargetOptions("all", "stored", ("ranks", "sharding"), needs_config=True),
    "meta": TargetOptions("model", "meta", ("ranks",)),
    "megatron": TargetOptions("model", "megatron", ("ranks", "layer_keys", "layer_spec")),
    "colossal": TargetOptions("all", "stored", ("ranks", "sharding")),
}
