"""Every family file against transformers' own classes."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import ckptcore
from ckptcore.api.convert import dry_run
from ckptcore.models import catalogue, data, family
from ckptcore.models.architecture import identify
from ckptcore.models.family import family_of, model_types
from tests.support import models
from tests.support.tensors import assert_same, exported, load_dcp, save_hf

FAMILIES = [name for name in model_types() if family_of(name).model_type == name]
# A dense family, a sparse one and a composite one stand for the others in `make test`.
BREADTH = [
    pytest.param(name, marks=() if name in ("llama", "deepseek_v3", "gemma3") else pytest.mark.slow)
    for name in FAMILIES
]
# Every key that changes the tensors of any family is tried on each, also if its file lacks it.
CHANGES = [
    {},
    {"head_dim": 6},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": None},
    {"q_lora_rank": None},
    {"q_lora_rank": None, "attention_bias": True},
    {"decoder_sparse_step": 2},
    {"mlp_only_layers": [1]},
    {"first_k_dense_replace": 0},
    {"first_k_dense_replace": 5},
    {"n_shared_experts": 0},
    {"num_experts": 5},
    {"num_local_experts": 5},
    {"num_labels": 5},
    {"mlp_layer_types": ["sparse", "dense"]},
    {"layer_types": ["full_attention", "linear_attention"]},
    {"indexer_types": ["full", "shared"]},
    {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    {"moe_latent_size": 9, "mlp_bias": True},
    *({key: value} for key, value in product(("attention_bias", "mlp_bias"), (True, False))),
]


def built(kind, document):
    """The published shapes, with tied copies, of the model that transformers makes of a config."""
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(json.loads(json.dumps(document))))
    published = revert_weight_conversion(model, model.state_dict())
    return {name: tuple(tensor.shape) for name, tensor in published.items()}


def variants(model_type):
    """Each of CHANGES, each true-or-false key flipped, and each size left to its default."""
    base = {"model_type": model_type, **models.SETTINGS[model_type]}
    parts = [key for key in ("text_config", "vision_config") if key in base] or [None]
    for part in parts:
        own = base[part] if part else base
        config = models.config_of(model_type)
        stated = vars(getattr(config, part) if part else config)
        flips = [{key: not value} for key, value in stated.items() if isinstance(value, bool)]
        changed = [own | change for change in (*CHANGES, *flips)]
        changed += [
            {k: v for k, v in own.items() if k != key} for key in own if key != "model_type"
        ]
        yield from (base | {part: each} if part else each for each in changed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", BREADTH)
def test_shapes_are_transformers_under_each_switch(model_type):
    kind, compared = models.class_of(model_type), 0
    for document in variants(model_type):
        document["architectures"] = [kind.__name__]
        try:
            want = built(kind, document)
        except Exception:
            continue  # transformers has no such model either
        assert identify(document).shapes == want, document
        compared += 1
    assert compared > 20


@pytest.mark.parametrize("model_type", FAMILIES)
def test_shapes_of_each_class_that_the_file_covers(model_type):
    covered = 0
    for name in catalogue.classes(model_type):
        document = models.config_of(model_type, num_labels=5).to_dict() | {"architectures": [name]}
        if shapes := identify(document).shapes:
            assert shapes == built(getattr(transformers, name), document), name
            covered += 1
    assert covered


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", BREADTH)
def test_each_naming_goes_there_and_back(convert, cli, tmp_path, out, model_type, tied):
    model = models.tiny(model_type, tie_word_embeddings=tied)
    for name, tensor in model.state_dict().items():
        if name.endswith("linear_attn.norm.weight"):  # near 1, so that Megatron's `w - 1` is exact
            tensor += 1
    source, want = models.step(tmp_path / "in", model), models.saved(tmp_path / "saved", model)
    result = convert(source, "--json", "--verify", "source").json
    assert (result["checked"], result["loads"], result["warnings"]) == ("family", True, [])
    assert_same(exported(out), want)
    convert(tmp_path / "saved", "--to", "dcp", "--names", "live", dest=tmp_path / "live")
    assert_same(load_dcp(tmp_path / "live"), model.state_dict())
    for naming in family_of(model_type).namings:
        if naming == "olmo_core":  # which is only read
            continue
        there = tmp_path / naming
        target = ("--to", "dcp", "--names", naming) if "torchtitan" in naming else ("--to", naming)
        unwindowed = ("--set", "+sliding_window=null") * (naming == "meta")  # params.json has none
        convert(source, *target, *unwindowed, "--verify", "source", dest=there)
        cli("diff", source, there)
        convert(there, "--overwrite")
        assert_same(exported(out), want)


@pytest.mark.parametrize("model_type", BREADTH)
def test_dropping_any_one_tensor_is_refused(tmp_path, out, model_type):
    model = models.tiny(model_type, tie_word_embeddings=False)
    source, job = tmp_path / "in", ckptcore.Job(source=tmp_path / "in", dest=out)
    whole = models.saved(source, model)
    assert dry_run(job).loads
    for state in (whole, model.state_dict()):
        for lost in state:
            save_hf({name: tensor for name, tensor in state.items() if name != lost}, source)
            with pytest.raises(ckptcore.SourceError, match="lacks") as refusal:
                dry_run(job)
            assert state is not whole or lost in str(refusal.value)


def test_kimi_k2_is_deepseek_v3(convert, tmp_path, out):
    model = models.tiny("deepseek_v3")
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    source = models.step(tmp_path / "in", model, model_type="kimi_k2", auto_map=code)
    (source / "modeling_deepseek.py").write_text("class DeepseekV3ForCausalLM: ...\n")
    assert convert(source, "--json").json["checked"] == "family"
    assert_same(exported(out), models.saved(tmp_path / "saved", model))
    convert(source, "--overwrite", "--to", "dcp", "--names", "torchtitan")


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    for name in ("families", "parts"):
        shutil.copytree(data.FOLDER / name, tmp_path / "data" / name)
    monkeypatch.setattr(data, "FOLDER", tmp_path / "data")
    yield tmp_path / "data"
    family.family_of.cache_clear()


@pytest.mark.parametrize("model_type", ["arcee", "unheard_of"])
def test_a_new_family_is_the_one_file_that_the_docs_show(convert, own_folder, tmp_path, model_type):
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text()
    text = re.search(r"```toml\n(# families/arcee.toml.*?)```", page, re.DOTALL)[1]
    (own_folder / "families" / f"{model_type}.toml").write_text(text)
    config = transformers.ArceeConfig(**models.SETTINGS["llama"], mlp_bias=True)
    model = transformers.ArceeForCausalLM(config)
    source = models.step(tmp_path / "in", model, model_type=model_type)
    result = convert(source, "--json").json
    assert (result["checked"], result["loads"], result["warnings"]) == ("family", True, [])
    models.step(source, model, model_type=model_type, intermediate_size=21)
    assert "[21, 48]" in convert(source, "--overwrite", code=3).err
