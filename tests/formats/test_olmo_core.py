"""OLMo-core's step folders against its own conversion and its own model's logits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.tensors import assert_same, exported, load_dcp

FIXTURES = Path(__file__).parents[1] / "fixtures"
ATTENTION = "model.block.sequence_mixer"


def step_of(model_type):
    return FIXTURES / f"olmo-core-{model_type}" / "step10"


def edit_json(path, changes):
    """Set each dotted key. None takes the key out."""
    document = json.loads(path.read_text())
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        section = document
        for parent in parents:
            section = section[parent]
        section[key] = value
        if value is None:
            del section[key]
    path.write_text(json.dumps(document))


@pytest.fixture
def copy_of(tmp_path):
    return lambda model_type: shutil.copytree(step_of(model_type), tmp_path / "run" / "step10")


@pytest.fixture
def assets_of(convert, tmp_path):
    """A folder with transformers' config.json of the fixture's model."""

    def make(model_type, changes):
        convert(step_of(model_type), dest=tmp_path / "made")
        (tmp_path / "assets").mkdir()
        edit_json(Path(shutil.copy(tmp_path / "made/config.json", tmp_path / "assets")), changes)
        return tmp_path / "assets"

    return make


@pytest.mark.parametrize("model_type", ["olmo2", "olmo3"])
def test_the_export_computes_what_olmo_core_did(convert, out, model_type):
    source = step_of(model_type)
    assert not convert(source, "--verify", "source").warnings
    assert_same(exported(out), load_file(source.parent / "expected-hf.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(out)
    config, want = model.config, load_file(source.parent / "expected-logits.safetensors")
    assert (config.model_type, config.eos_token_id) == (model_type, 2)
    assert config.max_position_embeddings == 64
    torch.testing.assert_close(model(want["input_ids"]).logits, want["logits"], atol=1e-4, rtol=0)


def test_the_run_the_step_and_the_weights_can_be_given(convert, copy_of, out):
    step = copy_of("olmo2")
    for source, *options in [(step.parent, "--step", "latest"), (step / "model_and_optim",)]:
        convert(source, *options, "--overwrite")
        assert json.loads((out / "config.json").read_text())["model_type"] == "olmo2"


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
def test_a_lost_file(convert, copy_of, name):
    step = copy_of("olmo2")
    (step / "model_and_optim" / name).unlink()
    assert name in convert(step, code=3).err


def test_the_trainers_state_is_not_taken_for_lost_weights(convert, copy_of):
    shutil.rmtree((step := copy_of("olmo2")) / "model_and_optim")
    assert "holds no checkpoint" in convert(step, code=3).err


def test_without_its_own_config(convert, copy_of, assets_of):
    ((step := copy_of("olmo2")) / "config.json").unlink()
    assert "--assets" in convert(step, code=2).err
    assert "nothing shows" in convert(step, "--assets", assets_of("olmo2", {})).err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.block.name": "default"}, "block.name=default"),
        ({"model.block.feed_forward_moe": {"num_experts": 4}}, "feed_forward_moe"),
        ({"model.embed_scale": 4.0}, "embed_scale=4.0"),
        ({"model.block.layer_norm.name": "default"}, "layer_norm.name=default"),
        ({"model.lm_head.layer_norm.eps": 0.1}, "differ in rms_norm_eps"),
        ({f"{ATTENTION}.clip_qkv": 8.0}, "clip_qkv=8.0"),
        ({f"{ATTENTION}.rope": None}, "no attention.rope"),
        ({f"{ATTENTION}.rope.name": "complex"}, "rope.name=complex"),
        ({f"{ATTENTION}.rope.scaling": {"_CLASS_": "ABF"}}, "ABF"),
    ],
)
def test_another_kind_of_model_is_only_resharded(convert, copy_of, assets_of, out, changes, words):
    edit_json((step := copy_of("olmo2")) / "config.json", changes)
    assert words in convert(step, code=2).err
    assert words in convert(step, "--assets", assets_of("olmo2", {}), code=3).err
    convert(step, "--to", "dcp", "--verify", "source")
    assert "model.blocks.0.attention.w_q.weight" in load_dcp(out)


def test_a_setting_of_a_later_release(convert, copy_of):
    edit_json((step := copy_of("olmo2")) / "config.json", {f"{ATTENTION}.novelty": 2})
    assert "attention.novelty" in convert(step, code=3).err
    convert(step, "--ignore-setting", "attention.novelty")


def test_a_damaged_config(convert, copy_of):
    edit_json((step := copy_of("olmo2")) / "config.json", {"model.n_layers": "many"})
    assert "config.json is damaged" in convert(step, code=3).err


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("olmo2", {"rope_parameters.rope_theta": 1e4, "rope_theta": 1e4}, "rope_theta"),
        ("olmo2", {"num_attention_heads": 2, "num_key_value_heads": 1}, "heads"),
        ("olmo2", {"rms_norm_eps": None}, "leaves out rms_norm_eps"),
        ("olmo2", {"model_type": "olmo3", "architectures": None}, "leaves out layer_types"),
        ("olmo3", {"model_type": "olmo2", "architectures": None}, "model_type"),
        ("olmo3", {"sliding_window": 5}, "sliding_window"),
        ("olmo3", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("olmo3", {"rope_parameters.full_attention.factor": 2.0}, "rope_scaling"),
        ("olmo3", {"rope_parameters.full_attention.attention_factor": 1.0}, "rope_scaling"),
        ("olmo3", {"rope_parameters.sliding_attention.rope_theta": 5e5}, "rope_local_base_freq"),
    ],
)
def test_a_config_that_the_run_contradicts(convert, assets_of, model_type, changes, words):
    assets = assets_of(model_type, changes)
    assert words in convert(step_of(model_type), "--assets", assets, code=3).err


def test_a_config_that_the_run_confirms(convert, assets_of):
    stated = {"rope_parameters.full_attention.attention_factor": 1.138629436111989}
    assert not convert(step_of("olmo3"), "--assets", assets_of("olmo3", stated)).warnings


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
def test_a_config_of_another_family(convert, assets_of, model_type):
    assets = assets_of("olmo2", {"model_type": model_type, "architectures": None})
    convert(step_of("olmo2"), "--assets", assets, code=(2, 3))
