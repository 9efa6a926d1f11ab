"""The job: one model for the flags, the job file, the event's options and the Prefect form."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ckptcore.errors import redact
from ckptcore.job import overrides
from ckptcore.job.formats import TARGETS, TargetName, TargetOptions
from ckptcore.job.paths import MAY_BE_HUB, ONE_PATH, SEVERAL_PATHS, split_weight
from ckptcore.job.schema import Schema
from ckptcore.job.schemes import LIKE_BASE, RecipeName
from ckptcore.job.sharding import MAX_RANKS
from ckptcore.job.values import (
    SLURM_JOBS,
    Size,
    Texts,
    Url,
    Urls,
    as_command,
    as_dtype,
    as_renames,
    as_several,
    as_step,
    as_word,
    passing,
    split_rename,
)
from ckptcore.storage import urls

DEFAULT_MEMORY = 256_000_000  # local disks use a small part of it

_NEWER = (
    "names",
    "keep_dtype",
    "set",
    "base",
    "lora_alpha",
    "step",
    "average_last",
    "layer_keys",
    "layer_spec",
    "dequantize",
    "quantize",
    "group_size",
    "rounding",
    "source_names",
    "prefer_assets",
    "ignore_setting",
    "card",
)

NamesOption = Literal["published", "live", "stored", "torchtitan", "torchtitan-0.4"]
Level = Literal["reload", "source", "model"]


class Options(Schema):
    """Everything about a job but its source and destination."""

    to: Annotated[TargetName, BeforeValidator(as_word)] = Field(
        "hf",
        description="hf (default), peft, dcp, deepspeed, megatron, verl, meta or colossal.",
    )
    select: str | None = Field(
        None,
        min_length=1,
        description="What to export. `model`: the weights, without nesting and wrapper prefixes "
        "(default for hf, meta and megatron). `all`: the optimizer and other state too (default "
        "for dcp, colossal, deepspeed and verl). Or a prefix such as `ema.`.",
    )
    names: Annotated[NamesOption | None, BeforeValidator(as_word)] = Field(
        None,
        description="How to name the model's tensors. `published`: as save_pretrained writes them "
        "(default for hf). `live`: as in the loaded model's state_dict() (default from hf to dcp "
        "and colossal). `stored`: untouched. `torchtitan`: as torchtitan 0.3 has them. "
        "`torchtitan-0.4`: as 0.4 has them.",
    )
    source_names: Url | None = Field(
        None, description="A naming file that translates the source's own names to transformers'."
    )
    include: Texts = Field((), description="Keep only the names that match one of these globs.")
    exclude: Texts = Field((), description="Drop the names that match one of these globs.")
    rename: Annotated[
        tuple[Annotated[str, passing(split_rename)], ...], BeforeValidator(as_renames)
    ] = Field((), description="REGEX=NEW, applied in order after include and exclude.")
    dtype: Annotated[Literal["bf16", "fp16", "fp32"] | None, BeforeValidator(as_dtype)] = Field(
        None, description="Cast the weights to bf16, fp16 or fp32."
    )
    keep_dtype: Texts = Field(
        (), description="Do not cast or quantize the names that match one of these globs."
    )
    dequantize: bool = Field(False, description="Turn quantized weights into bf16, or into dtype.")
    quantize: Annotated[RecipeName | None, BeforeValidator(as_word)] = Field(
        None,
        description="Write linear layers in this scheme, or in that of the quantized base.",
    )
    group_size: int | None = Field(
        None, ge=8, multiple_of=8, description="The weights that share a scale in int4; else 128."
    )
    rounding: Annotated[Literal["nearest", "stochastic"] | None, BeforeValidator(as_word)] = Field(
        None,
        description="How to quantize. By default it is stochastic only for a fine-tune of weights "
        "that had this scheme.",
    )
    split_experts: bool = Field(
        False, description="The same as names `published`, which has one tensor per expert."
    )
    max_shard_size: Size = Field(
        5_000_000_000, description="The most weight bytes per Hugging Face file, such as 5GB."
    )
    file_map: Url | None = Field(
        None,
        description="Cut files as this JSON says: a base model's index, or tensor name to number.",
    )
    assets: Url | None = Field(
        None, description="A folder or Hub id with the config and tokenizer."
    )
    prefer_assets: bool = Field(
        False, description="Take the files of assets even where the run has its own."
    )
    run_folder: Url | None = Field(
        None, description="The training run's folder: where to look for files that the step lacks."
    )
    set: Annotated[
        tuple[Annotated[str, passing(overrides.split)], ...], BeforeValidator(overrides.as_texts)
    ] = Field(
        (),
        description="KEY=VALUE for config.json, such as vocab_size=32001, or "
        "generation_config.KEY=VALUE. +KEY adds an unknown key.",
    )
    ignore_setting: Texts = Field(
        (), description="Unknown settings of the trainer that leave the model's function as it is."
    )
    diff: Urls = Field((), description="Weight diffs to add to the source, in order.")
    lora: Urls = Field((), description="LoRA adapters to fold into the weights, in order.")
    base: Url | None = Field(
        None, description="The model to merge into, if the source is an adapter: a path or Hub id."
    )
    lora_alpha: float | None = Field(
        None, gt=0, description="The adapter's lora_alpha, if no adapter_config.json says it."
    )
    step: Annotated[str | None, BeforeValidator(as_step)] = Field(
        None, description="The source is a run: take its `latest` or `best` step, or this one."
    )
    average_last: int | None = Field(
        None, ge=1, le=1000, description="The source is a run: average so many of its last steps."
    )
    average: Annotated[
        tuple[Annotated[Url, passing(split_weight)], ...], BeforeValidator(as_several)
    ] = Field((), description="PATH[:WEIGHT] to average with the source, whose weight is 1.")
    ranks: int | None = Field(
        None, ge=1, le=MAX_RANKS, description="How many ranks to write for (not for hf)."
    )
    sharding: Url | None = Field(
        None, description="A file of sharding specs by name pattern (dcp, colossal)."
    )
    layer_keys: Annotated[Literal["stacked", "per-layer"] | None, BeforeValidator(as_word)] = Field(
        None, description="For megatron: one key for all layers, or one each. By default as usual."
    )
    layer_spec: Annotated[Literal["te", "local"] | None, BeforeValidator(as_word)] = Field(
        None, description="For megatron: Transformer Engine's layers (default), or the local ones."
    )
    expert_parallel: bool = Field(
        True, description="For megatron's optimizer: whether the run will spread its experts."
    )
    replicas: Annotated[Literal["compare", "first"], BeforeValidator(as_word)] = Field(
        "compare", description="Refuse replicas that differ, or take the first rank's unchecked."
    )
    verify: Annotated[Level, BeforeValidator(as_word)] = Field(
        "reload",
        description="`reload` checks every stored byte. `source` also compares with the source as "
        "torch loads it. `model` also runs the export with transformers, in constant memory.",
    )
    reference_logits: Url | None = Field(
        None, description="For verify `model`: a safetensors file of `input_ids` and `logits`."
    )
    reference: bool = Field(
        True, description="Compare with the trainer's recorded output, if the checkpoint has one."
    )
    text: Url | None = Field(None, description="Run the model on this text file, for its loss.")
    window: int = Field(2048, ge=8, description="The most tokens of the text in one sequence.")
    max_loss: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="Refuse an export with a higher loss."
    )
    max_kl: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="Refuse an export with a higher KL divergence from the job's unrounded model.",
    )
    device: Annotated[str, BeforeValidator(as_word)] = Field(
        "cpu",
        pattern=r"^(cpu|cuda(:[0-9]+)?)$",
        description="Where a model is run: cpu or cuda[:N].",
    )
    check_finite: bool = Field(
        True, description="Refuse NaN or Inf in a weight, a scale or an optimizer's moment."
    )
    gate: Annotated[str | None, BeforeValidator(as_command)] = Field(
        None,
        description="A command that gets the verified export as its last argument. Unless it "
        "exits with 0, nothing is published.",
    )
    gate_timeout: int = Field(
        6 * 3600, ge=1, description="The seconds after which a gate is ended and counts as failed."
    )
    card: bool = Field(
        False, description="Add a model card, and leave paths out of the manifest, as on the Hub."
    )
    register_as: str | None = Field(
        None,
        description="Add the published export to MLflow's registry, as a version of this model.",
    )
    within: Urls = Field(
        (), description="Read nothing outside these folders, also not through symlinks."
    )
    workers: int | None = Field(
        None, ge=1, le=1024, description="Threads per process. By default, one per core up to 16."
    )
    memory: Size = Field(DEFAULT_MEMORY, description="The most for buffers, such as 256MB.")
    dask: str | None = Field(
        None,
        description="Write and verify on Dask: a scheduler's address, or `slurm` or `slurm:N` to "
        f"start up to {SLURM_JOBS} or N jobs.",
    )
    overwrite: bool = Field(
        False, description="Replace the old model, once the new one has verified."
    )

    @property
    def dequantizes(self) -> bool:
        return self.dequantize or self.quantize == LIKE_BASE

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        for name in dict.fromkeys(name for target in TARGETS.values() for name in target.takes):
            if getattr(self, name) and name not in self.target.takes:
                able = " or ".join(to for to, target in TARGETS.items() if name in target.takes)
                raise ValueError(f"--{name.replace('_', '-')} needs --to {able}, not {self.to}")
        edits = self.dtype or self.include or self.exclude or self.rename
        if edits and self.target.lays_out_optimizer and self.moves_optimizer:
            raise ValueError(
                f"--dtype, --include, --exclude and --rename do not go with the optimizer of --to "
                f"{self.to}"
            )
        if self.to == "verl" and self.naming != "live":
            raise ValueError("--to verl needs the live names")
        if self.runs_model and not self.target.is_pretrained:
            able = " or ".join(to for to, target in TARGETS.items() if target.is_pretrained)
            raise ValueError(f"--verify model, --text, --max-loss and --max-kl need --to {able}")
        if (self.base or self.to == "peft") and self.selection == "all":
            raise ValueError("--base and --to peft need the model alone: pass --select model")
        if self.base and self.to == "peft":
            raise ValueError("--base merges the adapter, and --to peft keeps it apart")
        if self.average_last and (self.lora or self.diff):
            raise ValueError("--lora and --diff would change only the last of --average-last")
        if self.register_as and not re.fullmatch(r"mlflow:\w[\w. -]*", self.register_as):
            raise ValueError("--register takes mlflow:NAME, of letters, digits, spaces and `_.-`")
        if self.keep_dtype and not (self.dtype or self.quantize):
            raise ValueError("--keep-dtype needs --dtype or --quantize")
        if self.group_size and self.quantize != "int4":
            raise ValueError("--group-size needs --quantize int4")
        if self.rounding and not self.quantize:
            raise ValueError("--rounding needs --quantize")
        if self.quantize and (self.naming != "published" or self.selection == "all"):
            raise ValueError("--quantize needs the model alone, under its published names")
        if self.split_experts and self.naming != "published":
            raise ValueError(f"--split-experts does not go with the {self.naming} names")
        is_stored = self.naming == "stored" and (self.names or self.target.is_pretrained)
        if self.source_names and is_stored:
            raise ValueError("--source-names translates, so it does not go with the stored names")
        if self.prefer_assets and not self.assets:
            raise ValueError("--prefer-assets needs --assets")
        if self.reference_logits and self.verify != "model":
            raise ValueError("--reference-logits needs --verify model")
        return self

    @property
    def target(self) -> TargetOptions:
        return TARGETS[self.to]

    @property
    def runs_model(self) -> bool:
        """Whether an option asks for the export to be run."""
        return self.verify == "model" or bool(self.text) or self.has_bound

    @property
    def has_bound(self) -> bool:
        return (self.max_loss, self.max_kl) != (None, None)

    @property
    def selection(self) -> str:
        return self.select or ("model" if self._is_for_torchtitan else self.target.select)

    @property
    def _is_for_torchtitan(self) -> bool:
        """torchtitan has its model at the top level, and no use for another trainer's state."""
        return (self.names or "").startswith("torchtitan")

    @property
    def moves_optimizer(self) -> bool:
        """Whether the source's optimizer, if it has one, gets the export's names and form."""
        if self.to == "dcp" and self._is_for_torchtitan:
            return self.select in (None, "all")
        is_able = self.target.lays_out_optimizer or (self.to == "dcp" and self.naming == "live")
        return is_able and self.selection == "all"

    @property
    def naming(self) -> str:
        """The names asked for. If no option asks, `stored` may yet become `live` for a source."""
        names = None if self.names == "stored" and self.target.has_own_names else self.names
        is_untouched = self.selection == "all" and not self.target.lays_out_optimizer
        naming = names or ("stored" if is_untouched else self.target.names)
        return "published" if self.split_experts and naming == "stored" else naming

    @property
    def paths(self) -> list[str]:
        """Every path that is read, but for the source."""
        single = (getattr(self, name) for name in ONE_PATH)
        return [
            *filter(None, single),
            *self.diff,
            *self.lora,
            *(split_weight(a)[0] for a in self.average),
        ]

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """A copy with `change` applied to every path that is read."""
        update: dict[str, Any] = {
            name: change(path) for name in ONE_PATH if (path := getattr(self, name))
        }
        update |= {name: tuple(map(change, getattr(self, name))) for name in SEVERAL_PATHS}
        update["average"] = tuple(f"{change(p)}:{w}" for p, w in map(split_weight, self.average))
        return self.model_copy(update=update)

    def absolute(self) -> Self:
        """The same options for a process that has another working folder."""
        hub = {name: urls.or_hub(text) for name in MAY_BE_HUB if (text := getattr(self, name))}
        within = tuple(map(urls.normalize, self.within))
        return self.with_paths(urls.normalize).model_copy(update={**hub, "within": within})


class _Ends(Schema):
    source: Url = Field(description="The checkpoint: a path, an fsspec URL or a Hub id.")
    dest: Url = Field(description="The folder to create: a path, an fsspec URL or hf://ORG/NAME.")


class Job(Options, _Ends):
    """One conversion."""

    def absolute(self) -> Self:
        ends = {"source": urls.as_source(self.source), "dest": urls.normalize(self.dest)}
        return super().absolute().model_copy(update=ends)

    def redacted(self) -> Self:
        """The job without the passwords of the URLs that it reads, for what is stored."""
        return self.with_paths(redact).model_copy(update={"source": redact(self.source)})

    @property
    def has_card(self) -> bool:
        return self.card or urls.protocol(self.dest) == "hf"

    def output_options(self) -> dict[str, Any]:
        """The fields that decide the bytes of the export, for a job whose paths are absolute."""
        how = {"dest", "run_folder", "within", "workers", "memory", "dask", "overwrite"}
        checks = {"verify", "reference_logits", "check_finite", "gate", "gate_timeout"}
        checks |= {"reference", "text", "window", "max_loss", "max_kl", "device", "register_as"}
        # An export of a version that lacked a field is still this job's, if that is not used.
        unused = {name for name in _NEWER if not getattr(self, name)}
        if self.expert_parallel or self.to != "megatron":
            unused.add("expert_parallel")
        if urls.protocol(self.dest) == "hf":  # the Hub always gets a card
            unused.add("card")
        fields = self.model_dump(mode="json", exclude=how | checks | unused)
        # A manifest records a single adapter as its path, and none as null.
        lora = list(self.lora) if len(self.lora) > 1 else next(iter(self.lora), None)
        return fields | {"select": self.selection, "lora": lora}


def checkpoints_read(job: Job) -> list[str]:
    averaged = (split_weight(text)[0] for text in job.average)
    return [job.source, *job.diff, *job.lora, *filter(None, [job.base]), *averaged]
