"""The flags of a job: their placeholders, and their groups in `--help`."""

from ckptcore.job.schemes import LIKE_BASE, RECIPES

# Each option is in one group, by what a user wants to do. The first group fits the first screen.
GROUPS = {
    "The common case": ("assets", "dtype", "to", "overwrite"),
    "Choose what to export": (
        *("step", "select", "include", "exclude", "rename", "names", "source_names"),
        "split_experts",
    ),
    "Settle the config": ("set", "prefer_assets", "run_folder", "ignore_setting"),
    "Merge": ("base", "lora", "lora_alpha", "diff", "average", "average_last"),
    "Quantize": ("quantize", "dequantize", "group_size", "rounding", "keep_dtype"),
    "Go on training": ("ranks", "sharding", "layer_keys", "layer_spec", "expert_parallel"),
    "Check": (
        *("verify", "text", "window", "max_loss", "max_kl", "reference", "reference_logits"),
        *("device", "check_finite", "replicas", "gate", "gate_timeout"),
    ),
    "Publish": ("max_shard_size", "file_map", "card", "register_as"),
    "Run": ("workers", "memory", "dask", "within"),
}

PLACEHOLDERS = {
    "to": "FORMAT",
    "select": "model|all|PREFIX",
    "names": "NAMING",
    "keep_dtype": "GLOB",
    "set": "KEY=VALUE",
    "ignore_setting": "NAME",
    "include": "GLOB",
    "exclude": "GLOB",
    "rename": "REGEX=NEW",
    "dtype": "TYPE",
    "quantize": "|".join([*RECIPES, LIKE_BASE]),
    "rounding": "nearest|stochastic",
    "layer_keys": "stacked|per-layer",
    "layer_spec": "te|local",
    "replicas": "compare|first",
    "verify": "reload|source|model",
    "max_shard_size": "SIZE",
    "memory": "SIZE",
    "average": "PATH[:WEIGHT]",
    "average_last": "N",
    "lora_alpha": "ALPHA",
    "assets": "DIR",
    "source_names": "FILE",
    "step": "latest|best|N",
    "group_size": "N",
    "ranks": "N",
    "workers": "N",
    "dask": "ADDRESS|slurm[:N]",
    "gate": "COMMAND",
    "gate_timeout": "SECONDS",
    "register_as": "mlflow:NAME",
    "text": "FILE",
    "window": "N",
    "max_loss": "X",
    "max_kl": "X",
    "device": "cpu|cuda",
}
# How a model is run, and the options of a job that say what its model is.
EVAL_OPTIONS = (
    *("text", "window", "device", "workers", "memory"),
    *("select", "source_names", "step", "assets", "prefer_assets", "run_folder", "set"),
    *("ignore_setting", "dequantize", "base", "lora", "lora_alpha"),
    *("diff", "average", "average_last"),
)
SERVE_OPTIONS = (
    *("gate", "gate_timeout", "verify", "text", "max_loss", "max_kl", "device"),
    *("card", "register_as"),
)


def flag_of(option: str) -> str:
    return "--" + option.removesuffix("_as").replace("_", "-")
