"""Adapters of Megatron-Bridge, verl and ms-swift: merged, or exported for PEFT."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ckptcore.models.names.naming import FamilyNaming
from ckptcore.models.names.translation import Translation
from ckptcore.tensors.cutting import transpose
from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp, save_hf

BRIDGE, MOE, SWIFT = (FIXTURES / f"lora-{name}" for name in ("bridge", "bridge-moe", "swift"))
STEP = "iter_0000003"
BRIDGE_NAMES = ("adapter.linear_in", "adapter.linear_out")
SWIFT_NAMES = ("lora_A.default", "lora_B.default")
SWIFT_ARGS = {"tuner_type": "lora", "lora_rank": 4, "tensor_model_parallel_size": 1}
QKV = "decoder.layers.self_attention.linear_qkv"
each_fixture = pytest.mark.parametrize("fixture", [BRIDGE, MOE, SWIFT], ids=lambda path: path.name)


def expected(fixture):
    return load_file(fixture / "expected-hf.safetensors")


def with_peft(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter).eval()


def copy_run(fixture, folder, **sections):
    """A copy of Bridge's run, with changes to the sections of its run_config.yaml."""
    run = shutil.copytree(fixture / "checkpoint", folder / "checkpoint")
    document = yaml.safe_load((run / STEP / "run_config.yaml").read_text())
    for section, changes in sections.items():
        document[section] |= changes
    (run / STEP / "run_config.yaml").write_text(yaml.safe_dump(document))
    return run


def stored(step):
    return {name: each for name, each in load_dcp(step).items() if torch.is_tensor(each)}


def save_step(tensors, step, args=None):
    save_dcp(tensors, step)
    (step / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    torch.save({"args": Namespace(**args)} if args else {}, step / "common.pt")
    return step


@each_fixture
def test_merges_as_the_trainer_does(convert, out, tmp_path, fixture):
    convert(fixture / "checkpoint", "--base", fixture / "base", "--verify", "source")
    assert_same(exported(out), expected(fixture))
    convert(fixture / "base", "--lora", fixture / "checkpoint", dest=tmp_path / "other")
    assert_same(exported(tmp_path / "other"), expected(fixture))
    again = convert(fixture / "checkpoint", "--base", out, code=3, dest=tmp_path / "twice")
    assert "twice" in again.err


@each_fixture
def test_peft_gives_the_trainers_logits(convert, out, fixture):
    convert(fixture / "checkpoint", "--to", "peft", "--assets", fixture / "base")
    want = load_file(fixture / "logits.safetensors")
    with torch.no_grad():
        got = with_peft(fixture / "base", out)(want["input_ids"]).logits
    torch.testing.assert_close(got, want["logits"], atol=1e-4, rtol=1e-4)
    if (fixture / "expected-adapter").exists():
        assert_same(exported(out), exported(fixture / "expected-adapter"))


@pytest.mark.parametrize("has_config", [True, False])
def test_a_megatron_base_is_found_from_the_settings(convert, out, tmp_path, has_config):
    run, base = copy_run(MOE, tmp_path), tmp_path / "pretrained"
    convert(MOE / "base", "--to", "megatron", dest=base)
    if not has_config:
        (base / "config.json").unlink()
    assert f"Base: {base}" in convert(run, "--json").out
    assert_same(exported(out), expected(MOE))


def test_another_base_than_the_named_one_is_refused(convert, tmp_path):
    run, weights = copy_run(BRIDGE, tmp_path), exported(BRIDGE / "base")
    tuned = {name: weight + 1 for name, weight in weights.items()}
    save_hf(tuned, tmp_path / "tuned", models.config_in(BRIDGE / "base"))
    convert(tmp_path / "tuned", "--to", "megatron", dest=tmp_path / "pretrained")
    assert "another model" in convert(run, "--base", BRIDGE / "base", code=3).err


def test_the_release_gives_the_config_but_never_the_weights(convert, out, tmp_path):
    run = copy_run(BRIDGE, tmp_path)
    assert "--assets" in convert(run, "--to", "peft", code=2).err
    shutil.copytree(BRIDGE / "base", tmp_path / "base")
    assert "adapter for pretrained" in convert(run, code=2).err
    convert(run, "--to", "peft")
    assert_same(exported(out), exported(BRIDGE / "expected-adapter"))


def test_a_named_base_outside_the_allowed_folders_is_not_read(convert, out, tmp_path):
    run = copy_run(BRIDGE, tmp_path, checkpoint={"pretrained_checkpoint": str(BRIDGE / "base")})
    assert "not found" in convert(run, "--within", tmp_path, code=2).err
    convert(run)
    assert_same(exported(out), expected(BRIDGE))


def test_any_adapter_can_be_resharded(convert, out, tmp_path):
    run = copy_run(BRIDGE, tmp_path, peft={"_target_": "megatron.bridge.peft.dora.DoRA"})
    convert(run, "--to", "dcp")
    assert_same(stored(out), stored(run / STEP))


def test_diff_needs_no_base(cli):
    cli("diff", BRIDGE / "checkpoint", BRIDGE / "checkpoint")


def as_verl(fixture, role):
    """verl's folders around Bridge's checkpoint. Its PEFT copy is Bridge's own export."""
    step = shutil.copytree(fixture / "checkpoint" / STEP, role / "model/dist_ckpt")
    settings = yaml.safe_load((step / "run_config.yaml").read_text())["model"]
    sizes = {key: settings[key] for key in ("num_layers", "tensor_model_parallel_size")}
    (role / "transformer_config.json").write_text(json.dumps(sizes))
    for name in ("run_config.yaml", "train_state.pt"):
        (step / name).unlink()
    shutil.copytree(fixture / "expected-adapter", role / "model/huggingface/adapter")
    shutil.copy(fixture / "base/config.json", role / "model/huggingface")
    return role


def test_verl_has_its_alpha_in_the_peft_copy(convert, out, tmp_path):
    role, base = as_verl(MOE, tmp_path / "actor"), ("--base", MOE / "base")
    convert(role, *base)
    assert_same(exported(out), expected(MOE))
    assert "alpha is 8" in convert(role, *base, "--lora-alpha", 4, code=2).err
    shutil.rmtree(role / "model/huggingface/adapter")
    assert "--lora-alpha" in convert(role, *base, code=2).err
    convert(role, *base, "--lora-alpha", 8, dest=tmp_path / "other")
    assert_same(exported(tmp_path / "other"), expected(MOE))


def test_verl_may_save_the_base_with_the_adapter(convert, out, tmp_path):
    role, step = as_verl(MOE, tmp_path / "actor"), tmp_path / "actor/model/dist_ckpt"
    convert(MOE / "base", "--to", "megatron", dest=tmp_path / "base")
    whole = stored(tmp_path / "base/release") | stored(step)
    shutil.rmtree(step)
    save_step(whole, step)
    convert(role)
    assert_same(exported(out), expected(MOE))
    convert(role, "--base", MOE / "base", "--overwrite")
    assert_same(exported(out), expected(MOE))
    convert(role, "--to", "peft", "--assets", MOE / "base", dest=tmp_path / "peft")
    assert_same(exported(tmp_path / "peft"), exported(MOE / "expected-adapter"))


@pytest.mark.parametrize(
    ("section", "changes", "named"),
    [
        ("peft", {"_target_": "megatron.bridge.peft.dora.DoRA"}, "DoRA"),
        ("peft", {"experts_shared_outer_loras": True}, "experts_shared_outer_loras"),
        ("peft", {"a_later_variant": 3}, "a_later_variant"),
        ("peft", {"dim": 8}, "rank is 8"),
        ("peft", {"alpha": 0}, "alpha"),
        ("model", {"expert_tensor_parallel_size": 2}, "expert_tensor_parallel_size=2"),
        ("model", {"num_query_groups": 1}, "num_key_value_heads"),
    ],
)
def test_a_setting_is_refused_by_name(convert, tmp_path, section, changes, named):
    run = copy_run(MOE, tmp_path, **{section: changes})
    assert named in convert(run, "--base", MOE / "base", code=3).err


@pytest.mark.parametrize(
    ("key", "shape", "named"),
    [
        (f"{QKV}.adapter.weight_magnitude", (2, 48), "DoRA"),
        (f"{QKV}.adapter.adapter_q.linear_in.weight", (2, 4, 16), "CanonicalLoRA"),
        (f"{QKV}.adapter.linear_out.bias", (2, 48), "unknown kind"),
        (f"{QKV}.lora_A.other.weight", (2, 4, 16), "several adapters"),
        (f"{QKV}.adapter.linear_out.weight", (2, 56, 4), "config"),
        (f"{QKV}.adapter.linear_out.weight", (2, 48, 3), "no product"),
        ("output_layer.modules_to_save.default.weight", (1, 16), "modules_to_save"),
        ("output_layer.weight", (1, 16), "trained beside"),
        ("output_layer.adapter.linear_in.weight", (4, 16), "two factors"),
        (
            "decoder.layers.mlp.experts.experts.linear_fc1.adapter.linear_in.weight",
            (2, 4, 16),
            "axis",
        ),
    ],
)
def test_a_tensor_is_refused_by_name(convert, tmp_path, key, shape, named):
    tensors = stored(MOE / "checkpoint" / STEP) | {key: torch.ones(shape)}
    step = save_step(tensors, tmp_path / STEP)
    options = ("--to", "peft", "--assets", MOE / "base", "--lora-alpha", 8)
    assert named in convert(step, *options, code=3).err


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tensor_model_parallel_size": None}, "tensor_model_parallel_size"),
        ({"lora_bias": "all"}, "lora_bias=all"),
        ({"tuner_type": "lora_llm"}, "lora_llm"),
    ],
)
def test_an_argument_of_swift_is_refused_by_name(convert, tmp_path, changes, named):
    args = SWIFT_ARGS | {"lora_alpha": 8, "tensor_model_parallel_size": 2} | changes
    step = save_step(stored(SWIFT / "checkpoint/iter_0000001"), tmp_path / STEP, args)
    assert named in convert(step, "--base", SWIFT / "base", code=3).err


def test_a_rule_that_transposes_is_refused(convert, monkeypatch):
    plain = FamilyNaming.to_published

    def transposing(self, tensors):
        return Translation({n: transpose(t) for n, t in plain(self, tensors).tensors.items()})

    monkeypatch.setattr(FamilyNaming, "to_published", transposing)
    options = ("--to", "peft", "--assets", BRIDGE / "base")
    assert "transposed" in convert(BRIDGE / "checkpoint", *options, code=3).err


# For families and layouts without a fixture, the tests fuse random factors as the trainers do.
LINEARS = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "self_attention.linear_q_down_proj": ("self_attn.q_a_proj",),
    "self_attention.linear_q_up_proj": ("self_attn.q_b_proj",),
    "self_attention.linear_kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
    "self_attention.linear_kv_up_proj": ("self_attn.kv_b_proj",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
    "mlp.router": ("mlp.gate",),
    "mlp.shared_experts.linear_fc1": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    "mlp.shared_experts.linear_fc2": ("mlp.shared_experts.down_proj",),
    "mlp.experts.experts.linear_fc1": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    "mlp.experts.experts.linear_fc2": ("mlp.experts.{}.down_proj",),
}
SPELLINGS = {
    "mixtral": {"mlp.": "block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
    "qwen2_moe": {"shared_experts": "shared_expert"},
}
EXPERTS, KV_HEADS, RANK = 12, 2, 4  # more than ten experts, whose names do not sort as text


class Tuned:
    """A tiny model's weights with random updates, and those updates as Megatron's factors."""

    def __init__(self, model_type, base, names, scale, expert_rank=RANK, ranks=1, only=""):
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        sizes = {key: EXPERTS for key in keys if key in models.SETTINGS[model_type]}
        if "moe_intermediate_size" in models.SETTINGS[model_type]:
            sizes["moe_intermediate_size"] = 8  # torch's grouped product needs a multiple of 4
        self.weights, self.factors = models.saved(base, models.tiny(model_type, **sizes)), {}
        self.spelling = SPELLINGS.get(model_type, {})
        self.scale, self.expert_rank, self.ranks = scale, expert_rank, ranks
        pairs = {} if only else {"output_layer": self._update(["lm_head.weight"], RANK, 1)}
        for layer in range(2):
            for linear in LINEARS:
                name = f"decoder.layers.{layer}.{linear}"
                if only in name and set(self._parts(layer, linear, 0)) <= self.weights.keys():
                    pairs[name] = self._adapt(layer, linear)
        for linear, pair in pairs.items():
            self.factors |= {f"{linear}.{n}.weight": t for n, t in zip(names, pair, strict=True)}

    def _parts(self, layer, linear, expert):
        parts = [f"model.layers.{layer}.{part.format(expert)}.weight" for part in LINEARS[linear]]
        for old, new in self.spelling.items():
            parts = [part.replace(old, new) for part in parts]
        return parts

    def _adapt(self, layer, linear):
        if "experts.experts" not in linear:
            blocks = KV_HEADS if "qkv" in linear else self.ranks
            return self._update(self._parts(layer, linear, 0), RANK, blocks)
        parts = (self._parts(layer, linear, expert) for expert in range(EXPERTS))
        pairs = [self._update(each, self.expert_rank, 1) for each in parts]
        return [torch.stack(factors) for factors in zip(*pairs, strict=True)]

    def _update(self, parts, rank, blocks):
        down = torch.randn(rank, self.weights[parts[0]].shape[1]) / 8
        ups = [torch.randn(len(self.weights[part]), rank) / 8 for part in parts]
        for part, up in zip(parts, ups, strict=True):
            self.weights[part] = self.weights[part] + self.scale(rank) * up @ down
        cut = [up.tensor_split(blocks) for up in ups]
        return down, torch.cat([pieces[block] for block in range(blocks) for pieces in cut])

    def assert_exported(self, convert, step, folder):
        convert(step, "--base", folder / "base", dest=folder / "merged")
        torch.testing.assert_close(exported(folder / "merged"), self.weights)
        convert(step, "--to", "peft", "--assets", folder / "base", dest=folder / "peft")
        models.assert_same_logits(folder / "merged", with_peft(folder / "base", folder / "peft"))
        convert(folder / "peft", "--base", folder / "base", dest=folder / "again")
        assert_same(exported(folder / "again"), exported(folder / "merged"))


FAMILIES = ["llama", "qwen2", "mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3"]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_bridge_with_a_smaller_rank_for_each_expert(convert, tmp_path, model_type):
    tuned = Tuned(model_type, tmp_path / "base", BRIDGE_NAMES, lambda r: 6 / r, expert_rank=2)
    step = save_step(tuned.factors, tmp_path / STEP)
    peft = {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": RANK, "alpha": 6}
    peft |= {"normalize_moe_lora": True, "share_expert_adapters": False}
    (step / "run_config.yaml").write_text(yaml.safe_dump({"peft": peft}))
    tuned.assert_exported(convert, step, tmp_path)


@pytest.mark.parametrize(("model_type", "ranks"), [("llama", 1), ("llama", 4), ("glm4_moe", 2)])
def test_swift_with_rslora_under_tensor_parallelism(convert, tmp_path, model_type, ranks):
    tuned = Tuned(model_type, tmp_path / "base", SWIFT_NAMES, lambda r: 3 / r**0.5, ranks=ranks)
    args = SWIFT_ARGS | {"lora_alpha": 3, "use_rslora": True, "tensor_model_parallel_size": ranks}
    tuned.assert_exported(convert, save_step(tuned.factors, tmp_path / STEP, args), tmp_path)


@pytest.mark.parametrize("part", ["shared_experts", "experts.experts", "layers.0.", "linear_fc2"])
def test_an_adapter_on_some_linears_only(convert, tmp_path, part):
    tuned = Tuned("glm4_moe", tmp_path / "base", SWIFT_NAMES, lambda rank: 1, only=part)
    step = save_step(tuned.factors, tmp_path / STEP, SWIFT_ARGS | {"lora_alpha": RANK})
    tuned.assert_exported(convert, step, tmp_path)


def test_a_layer_for_drafting_is_not_taken_for_another(convert, out, tmp_path):
    models.tiny("glm4_moe", num_nextn_predict_layers=1).config.save_pretrained(tmp_path / "base")
    options, args = ("--to", "peft", "--assets", tmp_path / "base"), SWIFT_ARGS | {"lora_alpha": 8}

    def adapted(*layers):
        linears = [f"{layer}.self_attention.linear_proj" for layer in layers]
        keys = [f"{linear}.{name}.weight" for linear in linears for name in SWIFT_NAMES]
        return {key: torch.ones((4, 48) if "lora_A" in key else (48, 4)) for key in keys}

    drafting = "mtp.layers.0.transformer_layer"
    alone = save_step(adapted(drafting), tmp_path / "alone", args)
    assert "multi-token" in convert(alone, *options, code=3).err
    convert(save_step(adapted("decoder.layers.1", drafting), tmp_path / "both", args), *options)
    assert {name.split(".")[4] for name in exported(out)} == {"1", "2"}


def test_interleaved_rotary_rows_are_reordered(convert, out, tmp_path):
    tuned = Tuned("llama", tmp_path / "base", SWIFT_NAMES, lambda rank: 1)
    for name in [name for name in tuned.factors if "linear_qkv.lora_B" in name]:
        heads = tuned.factors[name].view(KV_HEADS, 4, 12, RANK)  # two of q, then k and v
        heads[:, :3] = heads[:, :3].unflatten(2, (2, 6)).transpose(2, 3).flatten(2, 3).clone()
    args = SWIFT_ARGS | {"lora_alpha": RANK, "model_dir": str(tmp_path / "base")}
    args |= {"rotary_interleaved": True}
    args |= {"hidden_size": 48, "num_attention_heads": 4, "num_query_groups": KV_HEADS}
    convert(save_step(tuned.factors, tmp_path / STEP, args))
    torch.testing.assert_close(exported(out), tuned.weights)


def test_experts_without_a_gate_are_not_given_to_peft(convert, tmp_path):
    models.tiny("nemotron_h").save_pretrained(base := tmp_path / "base")
    linear = "decoder.layers.1.mlp.experts.experts.linear_fc1.adapter"
    shapes = {"linear_in": (3, RANK, 48), "linear_out": (3, 10, RANK)}
    factors = {f"{linear}.{name}.weight": torch.rand(shape) for name, shape in shapes.items()}
    step = save_step(factors, tmp_path / STEP)
    peft = {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": RANK, "alpha": 6}
    (step / "run_config.yaml").write_text(yaml.safe_dump({"peft": peft}))
    assert "routed experts" in convert(step, "--to", "peft", "--assets", base, code=2).err
