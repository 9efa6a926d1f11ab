"""config.json for a Megatron run: made from its arguments, or held against them."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.megatron import NAMING, facts
from ckptcore.formats.megatron.args import Args
from ckptcore.models import catalogue
from ckptcore.models.architecture import identify
from ckptcore.models.family import Family, family_of, model_types
from ckptcore.models.model import in_naming, model_of
from ckptcore.models.names.naming import namings
from ckptcore.tensors.node import Tensors

_EMBEDDING = "embedding.word_embeddings.weight"
_SHOWN_BY_SHAPES = ("ffn", "expert_ffn", "shared_ffn", "shared_experts")
_USUAL_MULTIPLE, _USUAL_MOST_RANKS = 128, 8  # for the padding of a run that does not say them


class Trained(NamedTuple):
    """A run's model, under Megatron's names."""

    url: str
    tensors: Tensors
    args: Args

    def layers_with(self, module: str) -> list[int]:
        return [int(name.split(".")[2]) for name in self.tensors if name.endswith(module)]


def made(run: Trained, chosen: Config) -> dict[str, Any]:
    """`chosen` is what --set says, which has to settle what the arguments leave open."""
    if not (run.args.num_layers and run.args.num_attention_heads and run.args.rotary_base):
        raise OptionError(
            f"{run.url} has no config.json, nor the settings to make one from. Pass --assets with "
            "a folder that has the model's."
        )
    vocabulary = chosen.get("vocab_size") or run.args.vocab_size
    if name := chosen.get("model_type"):
        in_naming(identify({"model_type": name}), namings()[NAMING], run.url)
    fitting = [name] if name else list(_fitting(run))
    if not fitting:
        raise SourceError(
            f"{run.url} is of none of the families {some(_families(), 20)}. --select all copies "
            "its tensors under their stored names."
        )
    asked = [f"--set model_type=... ({' or '.join(fitting)})"] if len(fitting) > 1 else []
    if not vocabulary:
        asked.append(f"--set vocab_size=... (it is padded to {_rows(run)})")
    if asked:
        raise OptionError(
            f"{run.url} has no config.json, and its arguments leave something open. Pass --assets "
            f"with a folder that has the model's, or else {' and '.join(asked)}."
        )
    return _config(run, fitting[0]) | {"vocab_size": vocabulary}


def _families() -> dict[str, Family]:
    found = ((name, family_of(name)) for name in model_types())
    return {n: f for n, f in found if f and f.model_type == n and NAMING in f.namings}


def _fitting(run: Trained) -> Iterator[str]:
    """The families that have exactly these tensors, and a key for each of the run's settings."""
    for name, family in _families().items():
        config = _config(run, name) | {"vocab_size": _rows(run)}
        has_experts = "experts" in family.sizes
        if has_experts != bool(run.args.num_experts) or facts.differences(
            run.args, facts.settings_in(config, family)
        ):
            continue
        model = model_of(run.url, run.tensors, config, NAMING)
        try:
            names = not model.unknown() and model.filled(model.published.tensors).keys()
        except SourceError:
            continue
        if names and names >= (model.architecture.shapes or {}).keys():
            yield name


def _config(run: Trained, model_type: str) -> dict[str, Any]:
    family = family_of(model_type)
    assert family
    sizes, args = facts.sizes_of(run.args), run.args
    if "expert_ffn" in sizes and "expert_ffn" not in family.sizes:
        sizes["ffn"] = sizes["expert_ffn"]
    dense = sorted(set(range(sizes["layers"])) - set(run.layers_with(".router.weight")))
    if family.sparse.first:
        sizes[family.sparse.first] = len(dense)
    classes = catalogue.classes(family.model_type)
    config: dict[str, Any] = {
        "architectures": [name for name in classes if name.endswith(family.heads[0])],
        "model_type": model_type,
        "max_position_embeddings": args.max_position_embeddings or args.seq_length or 4096,
    }
    for name, value in sizes.items():
        if (size := family.sizes.get(name)) and size.key:
            config[size.key[-1]] = bool(value) if size.switch else value
    if config.get("q_lora_rank") == 0:
        config["q_lora_rank"] = None
    if family.sparse.except_listed:
        config[family.sparse.except_listed] = dense
    keys = (*facts.COMMON, *family.namings[NAMING].config)
    settings = {
        "hidden_act": "silu",
        "tie_word_embeddings": "output_layer.weight" not in run.tensors,
    }
    config |= {k: value for k, value in (settings | facts.settings_of(args)).items() if k in keys}
    return config | ({"sliding_window": None} if config.get("sliding_window") == 0 else {})


def check(run: Trained, config: Config, chosen: Collection[str]) -> list[str]:
    """Refuses a config of another model. Returns warnings, for the keys that --set has `chosen`."""
    architecture = identify(config)
    in_naming(architecture, namings()[NAMING], run.url)
    family, sizes = architecture.family, architecture.sizes
    assert family
    for name, value in facts.sizes_of(run.args).items():
        size = family.sizes.get(name)
        if size and size.key and name not in _SHOWN_BY_SHAPES and sizes[name] != value:
            raise SourceError(_contradiction(run, size.key[-1], sizes[name], int(value)))
    if "vocab_size" not in chosen:
        _check_vocabulary(run, sizes["vocab"])
    settings, warnings = facts.settings_in(config, family), []
    for key, value in facts.differences(run.args, settings).items():
        if key in chosen:
            warnings.append(f"--set changes {key}, which was {json.dumps(value)} in training.")
        elif key in (*facts.COMMON, *family.namings[NAMING].config):
            typed = json.dumps(None if (key, value) == ("sliding_window", 0) else value)
            remedy = f" If it is this model's, pass --set '{key}={typed}'."
            raise SourceError(_contradiction(run, key, settings[key], value) + remedy)
        else:
            raise SourceError(
                f"{run.url} was trained with what transformers calls {key}={value}, which a "
                f"{family.model_type} cannot have."
            )
    return warnings


def _contradiction(run: Trained, key: str, stated: Any, trained: Any) -> str:
    return (
        f"config.json has {key} as {json.dumps(stated)}, but {run.url} was trained with "
        f"{json.dumps(trained)}. The config is another model's (see --assets)."
    )


def _rows(run: Trained) -> int:
    embedding = run.tensors.get(_EMBEDDING)
    return embedding.shape[0] if embedding and embedding.shape else 0


def _check_vocabulary(run: Trained, size: int) -> None:
    """Cutting off the padding must not cut off tokens."""
    args, rows = run.args, _rows(run)
    ranks = args.tensor_model_parallel_size or _USUAL_MOST_RANKS
    multiple = (args.make_vocab_size_divisible_by or _USUAL_MULTIPLE) * ranks
    least = min(args.vocab_size or rows - multiple + 1, rows)
    if rows and not least <= size <= rows:
        stated = f", for {args.vocab_size} tokens" if args.vocab_size else ""
        raise SourceError(
            f"config.json has vocab_size as {size}, but the embedding in {run.url} has {rows} "
            f"rows{stated}. The config is another model's (see --assets), or the run had another "
            f"vocabulary: --set vocab_size={rows} keeps every row."
        )


def with_extra_layers(run: Trained, config: Config) -> dict[str, Any]:
    """With the number of layers for further tokens that the run has, if the family has a key."""
    architecture, count = identify(config), len(run.layers_with(".eh_proj.weight"))
    family = architecture.family
    if not (family and family.extra_layers) or architecture.sizes[family.extra_layers] == count:
        return dict(config)
    first, *others = family.sizes[family.extra_layers].key
    return {**config, first: count} | {key: count for key in others if key in config}
