"""What a fine-tune never had comes from its base."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.support import models
from tests.support.tensors import assert_same, exported, save_dcp, save_hf


def with_drafts(folder, model, last, first_extra):
    """Save `model` as a release does: with a layer for multi-token prediction after its own."""
    own = models.saved(folder, model)
    drafts = {n.replace(last, first_extra): t + 1 for n, t in own.items() if n.startswith(last)}
    drafts[f"{first_extra}eh_proj.weight"] = torch.ones(48, 96)
    save_hf(own | drafts, folder)
    return drafts


@pytest.fixture
def vision_language(tmp_path):
    text = models.SETTINGS["qwen3"] | {"head_dim": 16, "mtp_num_hidden_layers": 1}
    text |= {"layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 48, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    with_drafts(tmp_path / "base", model, "model.language_model.layers.1.", "mtp.layers.0.")
    return tmp_path / "base"


def text_model_of(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert not any("visual" in name for name in model.state_dict())
    return model


def test_layers_for_drafting(convert, tmp_path, out):
    base, tuned = tmp_path / "base", models.tiny("glm4_moe", seed=1, num_nextn_predict_layers=1)
    release = models.tiny("glm4_moe", num_nextn_predict_layers=1)
    drafts = with_drafts(base, release, "model.layers.1.", "model.layers.2.")
    source, own = models.step(tmp_path / "in", tuned), models.saved(tmp_path / "saved", tuned)
    convert(source, "--assets", base, "--verify", "source")
    assert_same(exported(out), own | drafts)
    assert transformers.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 1
    convert(source, "--average", base, dest=tmp_path / "mean")
    assert exported(tmp_path / "mean").keys() == own.keys()
    convert(base, "--exclude", "*.layers.2.*", dest=tmp_path / "without")
    assert models.config_in(tmp_path / "without")["num_nextn_predict_layers"] == 0
    (base / "model.safetensors").write_bytes(b"cut short")
    assert "cannot be read" in convert(source, "--assets", base, "--overwrite").err
    (base / "model.safetensors").unlink()
    assert not convert(source, "--assets", base, "--overwrite").warnings
    assert_same(exported(out), own)
    assert transformers.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 0


def test_the_vision_tower_of_a_text_only_run(convert, vision_language, tmp_path, out):
    tuned, release = text_model_of(vision_language), exported(vision_language)
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    source = save_dcp({"model": tuned.state_dict()}, tmp_path / "in")
    convert(source, "--assets", vision_language)
    models.assert_same_logits(out, tuned)
    got = exported(out)
    assert got.keys() == release.keys()
    assert all(torch.equal(got[n], t) for n, t in release.items() if "visual" in n or "mtp" in n)
    (vision_language / "model.safetensors").unlink()
    assert convert(source, "--assets", vision_language, "--overwrite", "--json").json["loads"]
    assert "vision_config" not in models.config_in(out)
    models.assert_same_logits(out, tuned)


def test_a_text_only_adapter_on_its_vision_language_base(convert, vision_language, tmp_path, out):
    settings = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    tuned = get_peft_model(text_model_of(vision_language), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", vision_language)
    models.assert_same_logits(out, tuned)
    assert exported(out).keys() == exported(vision_language).keys()


@pytest.mark.parametrize("lost", ["layers.1.", "visual."])
def test_a_hole_in_the_run_is_never_filled(convert, vision_language, tmp_path, lost):
    state = transformers.AutoModelForImageTextToText.from_pretrained(vision_language).state_dict()
    source = save_dcp({n: t for n, t in state.items() if lost not in n}, tmp_path / "in")
    assert "random" in convert(source, "--assets", vision_language, code=3).err


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_tower_is_spelled_as_its_release_spells_it(convert, tmp_path, out, has_weights):
    model, base = models.tiny("gemma3"), tmp_path / "base"
    short = models.saved(base, model)
    released = {
        n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in short.items()
    }
    save_hf(released, base, models.config_in(base) | {"transformers_version": "4.50.0"})
    if not has_weights:
        (base / "model.safetensors").unlink()
    convert(models.step(tmp_path / "in", model), "--assets", base)
    assert_same(exported(out), released)
