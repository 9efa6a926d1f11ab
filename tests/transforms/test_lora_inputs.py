"""No weight that was trained with an adapter is lost, and the base is the adapter's own."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

import ckptcore
from tests.support import models
from tests.support.tensors import assert_same, exported


def tune(model, seed=0):
    torch.manual_seed(seed)
    settings = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(copy.deepcopy(model), settings)


def train_norms(tuned):
    norms = {n: weight for n, weight in tuned.named_parameters() if "norm" in n}
    for weight in norms.values():
        weight.data += torch.rand_like(weight)
    return {name: weight.data for name, weight in norms.items()}


@pytest.fixture
def base(tmp_path):
    models.tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def tuned(base):
    return tune(models.class_of("llama").from_pretrained(base))


@pytest.fixture
def adapter(tuned, tmp_path):
    tuned.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "file", ["non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors"]
)
def test_weights_in_a_file_beside_the_adapter(convert, base, tuned, adapter, tmp_path, out, file):
    (torch.save if file.endswith(".bin") else save_file)(train_norms(tuned), adapter / file)
    convert(adapter, "--base", base, "--verify", "source")
    models.assert_same_logits(out, tuned)
    convert(adapter, dest=(alone := tmp_path / "alone"))
    convert(base, "--lora", alone, "--overwrite")
    models.assert_same_logits(out, tuned)


def test_a_value_head_is_carried_and_unknown_weights_are_refused(convert, base, adapter, out):
    save_file(
        {"v_head.summary.weight": torch.ones(1, 48)}, head := adapter / "value_head.safetensors"
    )
    torch.save({}, adapter / "optimizer.pt")
    convert(adapter, "--base", base)
    assert (out / head.name).read_bytes() == head.read_bytes()
    torch.save({"weight": torch.ones(1)}, adapter / "model_extra.bin")
    assert "model_extra.bin" in convert(adapter, "--base", base, "--overwrite", code=3).err


@pytest.mark.parametrize("as_lora", [False, True])
def test_weights_that_were_trained_in_the_checkpoint_itself(
    convert, base, tuned, tmp_path, out, as_lora
):
    train_norms(tuned)
    state = {name: tensor.clone() for name, tensor in tuned.state_dict().items()}
    step = models.step(tmp_path / "step", tuned.get_base_model(), state)
    tuned.peft_config["default"].save_pretrained(step)
    convert(*((base, "--lora", step) if as_lora else (step, "--base", base)), "--verify", "source")
    models.assert_same_logits(out, tuned)
    assert exported(out).keys() == exported(base).keys()
    models.tiny("llama", seed=1, tie_word_embeddings=True).save_pretrained(tmp_path / "other")
    assert "frozen" in convert(step, "--base", tmp_path / "other", "--overwrite", code=3).err


def test_an_adapter_beside_its_base_is_applied(convert, base, tuned, tmp_path, out):
    plain = exported(base)
    tuned.save_pretrained(base)
    convert(base)
    models.assert_same_logits(out, tuned)
    fresh = models.tiny("llama", seed=1, tie_word_embeddings=True)
    ckptcore.load_into(fresh.state_dict(), base)
    torch.testing.assert_close(models.logits(fresh), models.logits(tuned))
    convert(base, "--lora", base / "adapter_model.safetensors", "--overwrite")
    models.assert_same_logits(out, tuned)
    torch.save({}, base / "adapter_model.pt")  # torchtune's, whose model is merged already
    convert(base, "--overwrite")
    assert_same(exported(out), plain)


def test_adapters_are_merged_in_order(convert, base, adapter, tmp_path, out):
    first = PeftModel.from_pretrained(models.class_of("llama").from_pretrained(base), adapter)
    second = tune(first.merge_and_unload(), seed=1)
    second.save_pretrained(tmp_path / "second")
    assert not convert(base, "--lora", adapter, "--lora", tmp_path / "second").warnings
    models.assert_same_logits(out, second)


def test_no_adapter_is_merged_twice(convert, base, adapter, tmp_path):
    assert "twice" in convert(base, "--lora", adapter, "--lora", adapter, code=3).err
    convert(adapter, "--base", base, dest=tmp_path / "merged")
    convert(tmp_path / "merged", "--dtype", "bf16", dest=tmp_path / "cast")
    moved = shutil.move(adapter, tmp_path / "moved")
    assert "twice" in convert(moved, "--base", tmp_path / "cast", code=3).err


def test_the_base_is_held_against_the_name_in_the_adapter(
    convert, base, tuned, adapter, tmp_path, out
):
    models.tiny("llama", seed=1, tie_word_embeddings=True).save_pretrained(tmp_path / "other")
    assert "is another model" in convert(adapter, "--base", tmp_path / "other", code=3).err
    assert not convert(adapter, "--base", shutil.copytree(base, tmp_path / "copy")).warnings
    models.assert_same_logits(out, tuned)
    file = adapter / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "org/Copy"})
    )
    assert not convert(adapter, "--base", tmp_path / "copy", "--overwrite").warnings
    assert "trained on org/Copy" in convert(adapter, "--base", base, "--overwrite").err


def test_an_empty_adapter_points_to_the_sharded_checkpoint(convert, base, adapter):
    save_file({}, adapter / "adapter_model.safetensors")
    (adapter / "global_step7").mkdir()
    assert str(adapter / "global_step7") in convert(adapter, "--base", base, code=3).err


@pytest.mark.parametrize("has_header", [True, False])
def test_diffusers_lora_files(convert, tmp_path, out, has_header):
    from diffusers import StableDiffusionPipeline, UNet2DConditionModel
    from diffusers.utils import convert_state_dict_to_diffusers
    from peft import get_peft_model_state_dict

    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "cross_attention_dim": 8}
    unet = UNet2DConditionModel(**blocks, **sizes, attention_head_dim=2, layers_per_block=1)
    unet.save_pretrained(tmp_path / "base")
    settings = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    unet.add_adapter(settings)
    factors = get_peft_model_state_dict(unet)
    StableDiffusionPipeline.save_lora_weights(
        tmp_path / "lora",
        factors if has_header else convert_state_dict_to_diffusers(factors),
        unet_lora_adapter_metadata=settings.to_dict() if has_header else None,
    )
    alpha = () if has_header else ("--lora-alpha", 6)
    convert(tmp_path / "lora", "--base", tmp_path / "base", *alpha)
    unet.fuse_lora()
    unet.unload_lora()
    torch.testing.assert_close(
        UNet2DConditionModel.from_pretrained(out).state_dict(), unet.state_dict()
    )


def test_each_adapter_has_its_own_settings(convert, base, tuned, adapter, tmp_path, out):
    settings = LoraConfig(r=2, lora_alpha=64, target_modules=["o_proj"], init_lora_weights=False)
    second = get_peft_model(tuned.merge_and_unload(), settings)
    second.save_pretrained(tmp_path / "second")
    copied = shutil.copytree(base, tmp_path / "copy")
    convert(adapter, "--base", copied, "--lora", tmp_path / "second")
    models.assert_same_logits(out, second)


def test_a_base_with_an_adapter_of_its_own_is_not_taken_for_plain(convert, cli, base, adapter, out):
    tune(models.class_of("llama").from_pretrained(base), seed=1).save_pretrained(base)
    assert "holds an adapter itself" in convert(adapter, "--base", base, code=2).err
    convert(base)
    assert cli("diff", base, out, "--json").json["equal"]


def test_assets_do_not_overrule_the_bases_config(convert, base, adapter, tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 5e5}
    models.config_of("llama", rope_parameters=rotary).save_pretrained(tmp_path / "assets")
    error = convert(adapter, "--base", base, "--assets", tmp_path / "assets", code=3).err
    assert "rope_theta" in error


def test_a_trained_embedding_stays_tied_to_the_head(convert, base, tuned, adapter, out):
    embedding = tuned.get_input_embeddings().weight.data.add_(0.5)
    torch.save(
        {"base_model.model.model.embed_tokens.weight": embedding},
        adapter / "non_lora_trainables.bin",
    )
    convert(adapter, "--base", base)
    models.assert_same_logits(out, tuned)


def test_an_adapter_alone_must_be_the_whole_fine_tune(convert, base, tuned, tmp_path, out):
    def save():
        state = {f"llm.{name}": tensor for name, tensor in tuned.state_dict().items()}
        return models.step(tmp_path / "step", tuned.get_base_model(), state)

    options = ("--to", "peft", "--lora-alpha", 8, "--assets", base)
    convert(save(), *options)
    loaded = PeftModel.from_pretrained(models.class_of("llama").from_pretrained(base), out)
    torch.testing.assert_close(models.logits(loaded), models.logits(tuned))
    train_norms(tuned)
    assert "trained beside" in convert(save(), *options, "--overwrite", code=3).err


def test_a_later_adapter_keeps_an_earlier_ones_change_of_the_head(convert, tmp_path, out):
    (plain := models.tiny("llama")).save_pretrained(tmp_path / "base")
    want = plain.lm_head.weight.data.clone()
    for name in ("first", "second"):
        settings = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        tuned = get_peft_model(copy.deepcopy(plain), settings)
        tuned.save_pretrained(tmp_path / name, save_embedding_layers=True)
        want += tuned.lm_head.get_delta_weight("default")
    convert(tmp_path / "base", "--lora", tmp_path / "first", "--lora", tmp_path / "second")
    torch.testing.assert_close(exported(out)["lm_head.weight"], want)


def test_an_adapter_on_a_base_that_peft_has_merged_into(convert, tuned, tmp_path, out):
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    second = tune(tuned.get_base_model(), seed=1)  # which still names the first base
    second.save_pretrained(tmp_path / "second")
    convert(tmp_path / "second", "--base", tmp_path / "merged")
    models.assert_same_logits(out, second)


@pytest.mark.parametrize(("model_type", "bare"), [("bert", "BertModel"), ("qwen3", "Qwen3Model")])
def test_a_classifier_on_a_bare_base(convert, tmp_path, out, model_type, bare):
    models.tiny(model_type, bare).save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    settings = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    tuned = get_peft_model(kind.from_pretrained(tmp_path / "base", num_labels=3), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", tmp_path / "base")
    torch.testing.assert_close(models.logits(kind.from_pretrained(out)), models.logits(tuned))
