import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, save_hf, weights


def test_average_over_formats_equals_torch(convert, tmp_path, out):
    a, b, c = (
        weights(seed, dtype=torch.bfloat16) | {"n": torch.tensor(seed)} for seed in (1, 2, 3)
    )
    save_dcp({"model": a}, tmp_path / "a")
    save_hf(b, tmp_path / "b")
    torch.save({"state_dict": c}, tmp_path / "c.pt")
    others = ("--average", tmp_path / "b", "--average", f"{tmp_path}/c.pt:0.5")
    convert(tmp_path / "a", *others, "--verify", "source")
    mean = {n: ((a[n].float() + b[n].float() + 0.5 * c[n].float()) / 2.5).bfloat16() for n in a}
    assert_same(exported(out), mean | {"n": a["n"]})


def test_average_refuses_another_model(convert, tmp_path):
    source = save_hf(weights(), tmp_path / "a")
    for other in (weights(count=2), weights(shape=(4, 6))):
        assert "layer" in convert(source, "--average", save_hf(other, tmp_path / "b"), code=3).err


@pytest.mark.parametrize("dtype", [None, "fp32"])
def test_diffs_are_summed_in_fp32_and_rounded_once(convert, tmp_path, out, dtype):
    base = weights(dtype=torch.bfloat16)
    first, second = (weights(seed, dtype=torch.float16) for seed in (1, 2))
    new = {"new.weight": torch.ones(2)}
    options = [
        "--diff",
        save_hf(first, tmp_path / "1"),
        "--diff",
        save_hf(second | new, tmp_path / "2"),
    ]
    convert(save_dcp(base, tmp_path / "base"), *options, *(("--dtype", dtype) if dtype else ()))
    sums = {n: base[n].float() + first[n].float() + second[n].float() for n in base}
    assert_same(exported(out), {n: t if dtype else t.bfloat16() for n, t in sums.items()} | new)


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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (training.llama, {"target_modules": "all-linear"}),
        (training.llama, {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        (
            training.llama,
            {
                "target_modules": ["q_proj", "up_proj"],
                "rank_pattern": {"up_proj": 2, "^model.layers.0.self_attn.q_proj": 3},
                "alpha_pattern": {r"layers\.1\..*_proj": 20},
            },
        ),
        (training.llama, {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm"]}),
        (training.llama, {"target_modules": ["embed_tokens", "lm_head"]}),
        (
            lambda: training.llama(attention_bias=True),
            {"target_modules": ["q_proj"], "bias": "all"},
        ),
        (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_lora_agrees_with_peft(convert, tmp_path, out, make, settings):
    base = make()
    base.save_pretrained(tmp_path / "base")
    want = adapted(base, tmp_path / "lora", **settings).merge_and_unload().state_dict()
    convert(tmp_path / "base", "--lora", tmp_path / "lora", "--verify", "model")
    got = exported(out)
    assert want.keys() - got.keys() <= {"lm_head.weight"}
    torch.testing.assert_close(got, {name: want[name] for name in got}, atol=1e-6, rtol=1e-6)
    assert any(not torch.equal(got[name], base.state_dict()[name]) for name in got)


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
    adapted(base, lora, target_modules=["q_proj"], use_dora=True)
    assert "use_dora" in convert(tmp_path / "base", "--lora", lora, code=3).err
    adapted(training.llama(num_hidden_layers=3), lora, target_modules=["q_proj"])
    assert "layers.2" in convert(tmp_path / "base", "--lora", lora, code=3).err
    settings = json.loads((lora / "adapter_config.json").read_text())
    (lora / "adapter_config.json").write_text(json.dumps(settings | {"init_lora_weights": "pissa"}))
    assert "pissa" in convert(tmp_path / "base", "--lora", lora, code=3).err


@pytest.mark.parametrize("in_base", [False, True])
@pytest.mark.parametrize("in_diff", [False, True])
def test_a_tied_head_gets_its_diff_whichever_side_stores_it(
    convert, tmp_path, out, in_base, in_diff
):
    model, name = training.llama(tie_word_embeddings=True), "model.embed_tokens.weight"
    base = {n: t for n, t in model.state_dict().items() if in_base or n != "lm_head.weight"}
    diff = dict.fromkeys([name, "lm_head.weight"][: 1 + in_diff], torch.ones(37, 32))
    source = save_hf(base, tmp_path / "base", model.config.to_dict())
    convert(source, "--diff", save_hf(diff, tmp_path / "diff"), "--to", "meta")
    assert torch.equal(torch.load(out / "consolidated.00.pth")["output.weight"], base[name] + 1)


def test_a_diff_that_matches_nothing_is_warned_of(convert, tmp_path):
    diff = save_hf({"other": torch.ones(1)}, tmp_path / "diff")
    assert "shares no name" in convert(save_hf(weights(), tmp_path / "base"), "--diff", diff).err


@pytest.mark.filterwarnings("ignore::UserWarning")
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
