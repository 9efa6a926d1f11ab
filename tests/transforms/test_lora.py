"""Adapters against PEFT's own `merge_and_unload` and logits."""

import copy
import json

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def made(name, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(architectures=[name], initializer_range=0.2, **settings))


def tied():
    return training.llama(tie_word_embeddings=True)


def moe(**more):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    return made("Qwen3MoeForCausalLM", **SIZES | experts | more)


def gpt_oss():
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 16}
    return made("GptOssForCausalLM", **SIZES | experts)


def llava():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 4}
    vision |= {"num_attention_heads": 2, "patch_size": 2}
    return made("LlavaForConditionalGeneration", text_config=SIZES, vision_config=vision)


def qwen_vl():
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = SIZES | {"rope_parameters": rope}
    vision |= {"out_hidden_size": 16}
    return made("Qwen2_5_VLForConditionalGeneration", text_config=text, vision_config=vision)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=training.IDS).logits


def loaded(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


def gpt2():
    sizes = {"vocab_size": 37, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def adapted(base, folder, **settings):
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model


QV, EXPERTS = ["q_proj", "v_proj"], ["experts.gate_up_proj", "experts.down_proj"]
PATTERNS = {
    "rank_pattern": {"up_proj": 2, "^model.layers.0.self_attn.q_proj": 3},
    "alpha_pattern": {r"layers\.1\..*_proj": 20},
}
CASES = {
    "all-linear": (training.llama, "all-linear", {}),
    "rslora": (training.llama, QV, {"use_rslora": True}),
    "patterns": (training.llama, ["q_proj", "up_proj"], PATTERNS),
    "whole modules": (training.llama, ["o_proj"], {"modules_to_save": ["lm_head", "norm"]}),
    "embeddings": (training.llama, ["embed_tokens", "lm_head"], {}),
    "a tied head": (tied, ["lm_head"], {}),
    "a tied embedding": (tied, ["embed_tokens"], {}),
    "kept tied": (tied, QV, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": (lambda: training.llama(attention_bias=True), QV, {"bias": "all"}),
    "own biases": (lambda: training.llama(attention_bias=True), QV, {"lora_bias": True}),
    "gpt2": (gpt2, ["c_attn", "c_proj"], {"fan_in_fan_out": True}),
    "gpt2's head": (gpt2, ["attn.c_proj", "lm_head"], {"fan_in_fan_out": True}),
    "dora": (training.llama, ["q_proj", "up_proj", "embed_tokens"], {"use_dora": True}),
    "gpt2's dora": (gpt2, ["c_attn", "c_proj"], {"use_dora": True}),
    "tokens": (training.llama, QV, {"trainable_token_indices": [7, 0, 14]}),
    "tied tokens": (tied, QV, {"trainable_token_indices": {"embed_tokens": [36, 7]}}),
    "experts": (moe, "all-linear", {}),
    "square experts": (lambda: moe(moe_intermediate_size=8), QV, {"target_parameters": EXPERTS}),
    "transposed experts": (gpt_oss, QV, {"target_parameters": EXPERTS}),
    "llava": (llava, QV, {"modules_to_save": ["multi_modal_projector"]}),
    "qwen2.5-vl": (qwen_vl, "all-linear", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_way_gives_the_trained_model(convert, tmp_path, case):
    make, targets, settings = CASES[case]
    base, adapter, step = make(), tmp_path / "adapter", tmp_path / "step"
    base.save_pretrained(tmp_path / "base")
    model = adapted(base, adapter, target_modules=targets, **settings)
    save_dcp({"model": model.state_dict()}, step / "pytorch_model_fsdp_0")
    model.peft_config["default"].save_pretrained(step)
    base.config.save_pretrained(step)
    want = logits(model)
    assert not torch.allclose(want, logits(base), atol=1e-2)

    convert(step, "--verify", "source", dest=tmp_path / "whole")
    convert(tmp_path / "base", "--lora", adapter, dest=tmp_path / "folded")
    convert(step, "--to", "peft", dest=tmp_path / "peft")
    convert(tmp_path / "peft", "--base", tmp_path / "base", dest=tmp_path / "based")
    again = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "peft")
    torch.testing.assert_close(logits(again), want)
    # PEFT's merge into a tied weight changes its twin too, and is then not the trained model.
    merged = None if "tied" in case or "head" in case else model.merge_and_unload().state_dict()
    for folder in ("whole", "folded", "based"):
        got = loaded(tmp_path / folder)
        torch.testing.assert_close(logits(got), want, atol=1e-4, rtol=1e-4)
        if merged:
            torch.testing.assert_close(got.state_dict(), merged, atol=1e-6, rtol=1e-5)
    assert case != "tied tokens" or got.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("base", "head", "task"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "SEQ_CLS"),
        ("BertForPreTraining", "BertForSequenceClassification", "SEQ_CLS"),
        ("BertForMaskedLM", "BertForTokenClassification", "TOKEN_CLS"),
    ],
)
def test_a_new_head(convert, tmp_path, out, base, head, task):
    made(base, **SIZES, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    start = getattr(transformers, head).from_pretrained(tmp_path / "base", num_labels=3)
    model = adapted(start, tmp_path / "lora", task_type=task)
    convert(tmp_path / "lora", "--base", tmp_path / "base")
    assert type(loaded(out)).__name__ == head
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=1e-4, rtol=1e-4)


def test_an_adapter_alone_needs_an_alpha_and_stays_an_adapter(convert, tmp_path, out):
    base, step = training.llama(), tmp_path / "step"
    model = adapted(base, tmp_path / "saved", target_modules=QV)
    save_dcp({"model": get_peft_model_state_dict(model)}, step / "pytorch_model_fsdp_0")
    assert "--lora-alpha" in convert(step, code=2).err
    assert convert(step, "--lora-alpha", 6, "--verify", "source", "--json").json["to"] == "peft"
    assert_same(exported(out), exported(tmp_path / "saved"))
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, out)), logits(model))

    settings = {"r": 4, "lora_alpha": 0, "base_model_name_or_path": "org/base"}
    (step / "lora_adapter").mkdir()
    (step / "lora_adapter" / "adapter_config.json").write_text(json.dumps(settings))
    assert "lora_alpha as 0" in convert(step, "--overwrite", code=3).err
    (step / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 6}')
    assert "for org/base" in convert(step, "--overwrite").out
    assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == 6


@pytest.mark.parametrize("empty", [lambda saved: {}, lambda saved: dict.fromkeys(saved)])
def test_an_empty_adapter_is_refused(convert, tmp_path, empty):
    (base := training.llama()).save_pretrained(tmp_path / "base")
    adapted(base, lora := tmp_path / "lora", target_modules=QV)
    save_file({n: torch.ones(0) for n in empty(exported(lora))}, lora / "adapter_model.safetensors")
    for arguments in ([lora], [tmp_path / "base", "--lora", lora]):
        assert "is empty" in convert(*arguments, code=3).err


def test_a_start_that_changes_the_base_merges_only_into_its_own(convert, tmp_path, out):
    (base := training.llama()).save_pretrained(tmp_path / "base")
    model = adapted(base, step := tmp_path / "step", target_modules=QV, init_lora_weights="pissa")
    assert "pissa" in convert(step, "--base", tmp_path / "base", code=3).err
    torch.save(model.state_dict(), step / "whole.pt")
    convert(step / "whole.pt", "--assets", tmp_path / "base")
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=1e-4, rtol=1e-4)
    convert(
        step / "whole.pt", "--names", "stored", "--include", "*lora_A*", dest=out.with_name("part")
    )
    part = exported(out.with_name("part"))
    assert len(part) == 4 and all("lora_A.default" in name for name in part)


def test_another_kind_of_adapter_is_copied_and_never_merged(convert, tmp_path, out):
    (base := training.llama()).save_pretrained(tmp_path / "base")
    model = get_peft_model(base, IA3Config())
    model.save_pretrained(tmp_path / "ia3")
    assert "IA3" in convert(tmp_path / "ia3", "--base", tmp_path / "base", code=3).err
    convert(tmp_path / "ia3")
    assert_same(load_file(out / "adapter_model.safetensors"), exported(tmp_path / "ia3"))
    torch.save(model.state_dict(), whole := tmp_path / "ia3" / "whole.pt")
    assert "IA3" in convert(whole, "--overwrite", code=3).err


def test_lora_keys_may_have_wrapper_prefixes(convert, tmp_path, out):
    base, path = training.llama(), tmp_path / "lora" / "adapter_model.safetensors"
    want = adapted(base, path.parent, target_modules=["q_proj"]).merge_and_unload().state_dict()
    wrapped = {
        "_orig_mod." + n.replace("self_attn", "_checkpoint_wrapped_module.self_attn"): t
        for n, t in load_file(path).items()
    }
    save_file(wrapped, path)
    convert(save_dcp({"model": base.state_dict()}, tmp_path / "base"), "--lora", path.parent)
    torch.testing.assert_close(exported(out), dict(want), atol=1e-6, rtol=1e-6)


def test_lora_refuses_variants_and_stray_keys(convert, tmp_path):
    base, lora = training.llama(), tmp_path / "lora"
    base.save_pretrained(tmp_path / "base")
    adapted(training.llama(num_hidden_layers=3), lora, target_modules=["q_proj"])
    assert "layers.2" in convert(tmp_path / "base", "--lora", lora, code=3).err
    settings = json.loads((lora / "adapter_config.json").read_text())
    for key, value in ("init_lora_weights", "astra"), ("use_next_years_variant", True):
        (lora / "adapter_config.json").write_text(json.dumps(settings | {key: value}))
        assert key in convert(tmp_path / "base", "--lora", lora, code=3).err


def test_an_adapter_brings_its_new_tokens_and_its_template(convert, tmp_path, out):
    base = training.llama()
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(40, mean_resizing=False)
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    model = adapted(base, tmp_path / "lora", **settings)
    model.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    for folder in ("base", "lora"):
        (tmp_path / folder / "chat_template.jinja").write_text(folder)
    convert(tmp_path / "base", "--lora", tmp_path / "lora", "--verify", "model")
    torch.testing.assert_close(exported(out), dict(model.merge_and_unload().state_dict()))
    assert (out / "chat_template.jinja").read_text() == "lora"
    (tmp_path / "lora" / "chat_template.jinja").unlink()
    (tmp_path / "lora" / "tokenizer_config.json").write_text('{"chat_template": "inside"}')
    convert(tmp_path / "lora", "--base", tmp_path / "base", "--overwrite")
    assert not (out / "chat_template.jinja").exists()


@pytest.mark.parametrize("has_config", [True, False])
def test_trained_biases_heads_and_new_tokens_are_never_dropped(convert, tmp_path, out, has_config):
    made("Qwen2ForCausalLM", **SIZES).save_pretrained(base := tmp_path / "base")
    (grown := loaded(base)).resize_token_embeddings(40, mean_resizing=False)
    settings = {"target_modules": QV, "bias": "lora_only", "modules_to_save": ["lm_head"]}
    model = adapted(grown, step := tmp_path / "step", **settings)
    for name, weight in model.named_parameters():
        weight.data += 0.3 * (weight.requires_grad and name.endswith("bias"))
    model.save_pretrained(step, save_embedding_layers=True)
    source = step if has_config else save_dcp({"model": model.state_dict()}, tmp_path / "whole")
    convert(source, "--base", base, "--lora-alpha", 6)
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=1e-4, rtol=1e-4)
    assert "gives 6" in convert(step, "--lora-alpha", 7, "--overwrite", code=2).err


def test_diff_finds_a_lora_run_equal_to_its_export(cli, convert, tmp_path, out):
    model = adapted(base := training.llama(), step := tmp_path / "step", target_modules=QV)
    base.config.save_pretrained(step)
    torch.save(model.state_dict(), step / "whole.pt")
    convert(step / "whole.pt")
    assert cli("diff", step / "whole.pt", out, "--json").json["equal"]
