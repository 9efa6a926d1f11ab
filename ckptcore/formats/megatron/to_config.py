"""Makes a config.json from a Megatron run's arguments, or states what a given one must say."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.settings import Statement
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.megatron import NAMING, facts
from ckptcore.formats.megatron.allow_list import COPY_AS_STORED
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.registry import namings
from ckptcore.models import catalogue, evidence
from ckptcore.models.architecture import identify, is_task_head
from ckptcore.models.family import Family, family_of, model_types
from ckptcore.models.model import Model
from ckptcore.models.names.naming import in_naming
from ckptcore.models.recognition import untranslated_names
from ckptcore.tensors.node import Tensors

_EMBEDDING = "embedding.word_embeddings.weight"
_GIVE_ASSETS = "Pass --assets with a folder that has the model's config.json."
_OF_ANY_FAMILY = ("rms_norm_eps", "rope_theta", "rope_scaling", "hidden_act", "num_experts_per_tok")
_SHOWN_BY_SHAPES = ("ffn", "expert_ffn", "shared_ffn", "shared_experts")
_USUAL_MULTIPLE, _USUAL_MOST_RANKS = 128, 8  # assumed if the run does not state its padding


class TrainedModel(NamedTuple):
    """A run's model, under Megatron's names."""

    url: str
    tensors: Tensors
    args: Args

    def layers_with(self, module: str) -> list[int]:
        return [int(name.split(".")[2]) for name in self.tensors if name.endswith(module)]


def make_config(run: TrainedModel, overrides: Config) -> dict[str, Any]:
    """A config for the run. `overrides`, from --set, must settle what the arguments leave open."""
    if not (run.args.num_layers and run.args.num_attention_heads and run.args.rotary_base):
        raise OptionError(
            f"{run.url} has no config.json, nor the settings to make one from.",
            _GIVE_ASSETS,
        )
    vocabulary = overrides.get("vocab_size") or run.args.vocab_size
    if name := overrides.get("model_type"):
        in_naming(identify({"model_type": name}), namings()[NAMING], run.url)
        if (family := family_of(name)) and family.namings[NAMING].needs_config:
            raise OptionError(f"Megatron's arguments do not give a {name}'s config.", _GIVE_ASSETS)
    fitting = [name] if name else list(_fitting_families(run))
    if not fitting:
        raise SourceError(
            f"{run.url} is of none of the families {some(_families(), 20)}, whose configs can be "
            "made from Megatron's arguments.",
            f"{_GIVE_ASSETS} {COPY_AS_STORED}",
        )
    asked = [f"--set model_type=... ({' or '.join(fitting)})"] if len(fitting) > 1 else []
    if not vocabulary:
        asked.append(f"--set vocab_size=... (it is padded to {_embedding_rows(run)})")
    if asked:
        raise OptionError(
            f"{run.url} has no config.json, and its arguments leave something open.",
            "Pass --assets with a folder that has the model's config.json, or else "
            f"{' and '.join(asked)}.",
        )
    return _config_for(run, fitting[0]) | {"vocab_size": vocabulary}


def _families() -> dict[str, Family]:
    found = ((name, family_of(name)) for name in model_types())
    own = {n: f for n, f in found if f and f.model_type == n and NAMING in f.namings}
    return {name: family for name, family in own.items() if not family.namings[NAMING].needs_config}


def _fitting_families(run: TrainedModel) -> Iterator[str]:
    """The families that have exactly these tensors, and a key for each of the run's settings."""
    for name, family in _families().items():
        config = _config_for(run, name) | {"vocab_size": _embedding_rows(run)}
        if ("experts" in family.sizes) != bool(run.args.num_experts):
            continue
        if facts.differences(run.args, evidence.text_settings_of(config), family):
            continue
        model = Model(run.url, run.tensors, identify(config), namings()[NAMING])
        try:
            names = not untranslated_names(model, namings()) and model.with_tied_copies.keys()
        except SourceError:
            continue
        if names and names >= (model.architecture.shapes or {}).keys():
            yield name


def _config_for(run: TrainedModel, model_type: str) -> dict[str, Any]:
    family = family_of(model_type)
    assert family
    sizes, args = facts.sizes_of(run.args), run.args
    if "expert_ffn" in sizes and "expert_ffn" not in family.sizes:
        sizes["ffn"] = sizes["expert_ffn"]
    dense = sorted(set(range(sizes["layers"])) - set(run.layers_with(".router.weight")))
    sparse = family.layer_kinds["sparse"]
    if sparse.first:
        sizes[sparse.first] = len(dense)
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
    if sparse.except_listed:
        config[sparse.except_listed] = dense
    keys = (*evidence.COMMON, *family.settings)
    settings = {
        "hidden_act": "silu",
        "tie_word_embeddings": "output_layer.weight" not in run.tensors,
    }
    config |= {k: value for k, value in (settings | facts.settings_of(args)).items() if k in keys}
    return config | ({"sliding_window": None} if config.get("sliding_window") == 0 else {})


def statements(run: TrainedModel, config: Config) -> list[Statement]:
    """The run's sizes, and each setting that has another effect than its value in `config`."""
    architecture, origin = identify(config), f"the run's arguments in {run.url}"
    if not any("decoder.layers." in name for name in run.tensors):  # --source-names has named them
        return _statements_for_any_family(run, origin)
    in_naming(architecture, namings()[NAMING], run.url, run.tensors)
    family = architecture.family
    assert family
    found = [
        Statement(size.key[-1], bool(value) if size.switch else value, origin, is_size=True)
        for name, value in facts.sizes_of(run.args).items()
        if (size := family.sizes.get(name)) and size.key and not size.counts
        if name not in _SHOWN_BY_SHAPES
    ]
    differences = facts.differences(run.args, evidence.text_settings_of(config), family)
    if any(map(is_task_head, run.tensors)):  # a critic has a head of its own, whatever it says
        differences.pop("tie_word_embeddings", None)
    found += [Statement(family.text_key(key), value, origin) for key, value in differences.items()]
    tower = run.args.vision_config.model_dump(exclude_none=True) if run.args.vision_config else {}
    found += [
        Statement(f"vision_config.{k}", v, origin, k == "num_heads") for k, v in tower.items()
    ]
    key = family.text_key("vocab_size")
    return found + _vocabulary_statements(run, key, architecture.sizes["vocab"])


def _statements_for_any_family(run: TrainedModel, origin: str) -> list[Statement]:
    if run.args.apply_layernorm_1p:
        raise SourceError(
            f"{run.url} has zero-centred norms, and only a family's file can say whether "
            "transformers keeps them so.",
            COPY_AS_STORED,
        )
    stated = facts.settings_of(run.args)
    return [Statement(key, stated[key], origin) for key in _OF_ANY_FAMILY if key in stated]


def _embedding_rows(run: TrainedModel) -> int:
    embedding = next(
        (node for name, node in run.tensors.items() if name.endswith(_EMBEDDING)), None
    )
    return embedding.shape[0] if embedding and embedding.shape else 0


def _vocabulary_statements(run: TrainedModel, key: str, size: int) -> list[Statement]:
    """A statement if cutting the embedding to `size` rows would cut off more than padding."""
    args, rows = run.args, _embedding_rows(run)
    ranks = args.tensor_model_parallel_size or _USUAL_MOST_RANKS
    multiple = (args.make_vocab_size_divisible_by or _USUAL_MULTIPLE) * ranks
    least = min(args.vocab_size or rows - multiple + 1, rows)
    if not rows or least <= size <= rows:
        return []
    return [Statement(key, rows, f"the rows of the embedding in {run.url}")]
