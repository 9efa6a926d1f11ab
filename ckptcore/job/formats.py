"""The registry of formats: one line for each folder in `formats/`.

The registry lies here so that a job can be validated without importing any format.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple


class TargetOptions(NamedTuple):
    """What `--to FORMAT` means for the other options.

    Attributes:
        select: The default of `--select`.
        names: The default of `--names`, when the model is selected.
        takes: The options that this target accepts and other targets may not.
        is_pretrained: Whether `from_pretrained` is what loads the export.
        needs_config: Whether even resharding within this format needs the model's config.
        lays_out_optimizer: Whether the format has a layout of its own for an optimizer's state.
        read_as: The source format that reads the export back, if that has another name.
    """

    select: str
    names: str
    takes: tuple[str, ...] = ()
    is_pretrained: bool = False
    needs_config: bool = False
    lays_out_optimizer: bool = False
    read_as: str | None = None

    @property
    def has_own_names(self) -> bool:
        """Whether the format stores every model under a trainer's names."""
        return self.names not in ("published", "live", "stored")


# Each folder, with its options if the format can be written. The first format that recognizes a
# checkpoint reads it, so the formats with the loosest file names come last.
FORMATS: dict[str, TargetOptions | None] = {
    "megatron": TargetOptions(
        "model",
        "megatron",
        ("ranks", "layer_keys", "layer_spec"),
        needs_config=True,
        lays_out_optimizer=True,
    ),
    "dcp": TargetOptions("all", "stored", ("ranks", "sharding")),
    "torchtitan": None,
    "olmo_core": None,
    "colossal": TargetOptions("all", "stored", ("ranks", "sharding")),
    "deepspeed": TargetOptions("all", "live", lays_out_optimizer=True),
    "dtensor": None,
    "verl": TargetOptions("all", "live", ("ranks",), lays_out_optimizer=True, read_as="dtensor"),
    "hf_ranks": None,
    "hf": TargetOptions("model", "published", ("file_map", "quantize"), is_pretrained=True),
    "peft": TargetOptions("model", "published", read_as="hf"),
    "meta": TargetOptions("model", "meta", ("ranks",)),
    "torch_save": None,
}
TARGETS = {name: options for name, options in FORMATS.items() if options}

if TYPE_CHECKING:
    TargetName = str
else:
    TargetName = Literal[tuple(sorted(TARGETS))]
