"""The newer families, in checkpoints that Megatron-Bridge's own `pretrain` saved."""

import json
import re
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import ckptcore
from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_hf

NAMES = ("fsdp", "gemma3", "glm45-mtp", "glm5", "gpt-oss", "nemotron-h")
NAMES += ("qwen35", "qwen3next", "qwen3vl")
STEP = "checkpoint/iter_0000003"


def fixture_of(name):
    return FIXTURES / f"bridge-{name}"


def weights_in(folder):
    """The model's tensors as torch loads them, and the modules that have an `_extra_state`."""
    checkpoint = ckptcore.open_checkpoint(folder)
    names = [n for n in checkpoint.tensors if "optimizer" not in n and "_extra_state" not in n]
    reader = torch.distributed.checkpoint.FileSystemReader(folder)
    state = {n: torch.empty(checkpoint.tensors[n].shape, dtype=torch.float32) for n in names}
    torch.distributed.checkpoint.load(state, storage_reader=reader, no_dist=True)
    return state, {name for name in checkpoint.values if "_extra_state" in name}


@pytest.mark.parametrize("name", NAMES)
def test_the_trainers_weights_and_logits(convert, out, name):
    fixture = fixture_of(name)
    result = convert(
        fixture / "checkpoint", "--assets", fixture, "--verify", "source", "--json"
    ).json
    assert (result["checked"], result["loads"], result["warnings"]) == ("family", True, [])
    assert_same(exported(out), load_file(fixture / "expected-hf.safetensors"))
    recorded = "expected-text-forward" if name == "qwen3vl" else "expected-logits"
    want = load_file(fixture / f"{recorded}.safetensors")
    kind = getattr(transformers, models.config_in(out)["architectures"][0])
    with torch.no_grad():
        logits = kind.from_pretrained(out, dtype=torch.float32)(want["input_ids"]).logits
    torch.testing.assert_close(logits, want["logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES[1:])
def test_what_is_written_is_what_megatron_saved(convert, tmp_path, out, name):
    """Megatron loads by these keys and shapes, so its own save shows what it asks for."""
    fixture, source = fixture_of(name), tmp_path / "hf"
    source.mkdir()
    shutil.copy(fixture / "config.json", source)
    shutil.copy(fixture / "expected-hf.safetensors", source / "model.safetensors")
    convert(source, "--to", "megatron")
    (ours, our_states), (theirs, their_states) = map(weights_in, (out / "release", fixture / STEP))
    assert_same(ours, theirs)
    assert our_states >= their_states
    convert(out, dest=tmp_path / "back")
    assert_same(exported(tmp_path / "back"), exported(source))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "query_pre_attn_scalar", 16),
        ("gemma3", "sliding_window", 5),
        ("gemma3", "hidden_activation", "silu"),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "layer_types", ["sliding_attention", "full_attention"] * 3),
        ("gemma3", "rope_parameters.sliding_attention.rope_theta", 2e4),
        ("gemma3", "rope_parameters.full_attention.factor", 4.0),
        ("gpt-oss", "swiglu_limit", 6.0),
        ("gpt-oss", "rope_parameters.truncate", True),
        ("gpt-oss", "layer_types", ["full_attention", "sliding_attention"]),
        ("glm5", "index_topk", 5),
        ("nemotron-h", "mlp_hidden_act", "relu"),
        ("nemotron-h", "time_step_limit", [0.0, 0.01]),
        ("nemotron-h", "layer_norm_epsilon", 1e-6),
        ("nemotron-h", "routed_scaling_factor", 1.0),
        ("qwen3next", "rope_parameters.partial_rotary_factor", 0.5),
        ("qwen35", "text_config.rope_parameters.rope_theta", 1e6),
        ("qwen35", "text_config.rope_parameters.mrope_section", [1, 2, 1]),
        ("qwen3vl", "vision_config.num_heads", 4),
        ("qwen3vl", "vision_config.deepstack_visual_indexes", [1, 2]),
    ],
)
def test_a_config_that_the_run_contradicts(convert, tmp_path, name, key, value):
    holder = config = models.config_in(fixture_of(name))
    *path, last = key.split(".")
    for part in path:
        holder = holder[part]
    holder[last] = value
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/config.json").write_text(json.dumps(config))
    error = convert(fixture_of(name) / "checkpoint", "--assets", tmp_path / "assets", code=3).err
    assert re.search("config.json has .* but it is", error)


def with_settings(name, folder, **changes):
    shutil.copytree(fixture_of(name) / STEP, folder)
    document = yaml.safe_load((folder / "run_config.yaml").read_text())
    document["model"] |= changes
    (folder / "run_config.yaml").write_text(yaml.safe_dump(document))
    return folder


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt-oss", {"glu_linear_offset": 0.0}),
        ("gpt-oss", {"softmax_type": "off-by-one"}),
        ("glm5", {"dsa_indexer_rope_interleaved": False}),
        ("nemotron-h", {"position_embedding_type": "rope"}),
        ("qwen3next", {"rotary_interleaved": True}),
        ("glm45-mtp", {"attention_output_gate": True}),
    ],
)
def test_a_setting_that_the_family_does_not_have(convert, tmp_path, name, change):
    source = with_settings(name, tmp_path / "in", **change)
    assert next(iter(change)) in convert(source, "--assets", fixture_of(name), code=3).err


def test_a_gemma_whose_run_has_plain_norms_loses_their_one(convert, tmp_path, out):
    source = with_settings("gemma3", tmp_path / "in", layernorm_zero_centered_gamma=False)
    convert(source, "--assets", fixture_of("gemma3"))
    want = load_file(fixture_of("gemma3") / "expected-hf.safetensors")
    assert_same(exported(out), {n: t.float() - 1 if "norm" in n else t for n, t in want.items()})


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_without_its_config_such_a_run_asks_for_it(convert, name):
    assert "--assets" in convert(fixture_of(name) / "checkpoint", code=3).err


@pytest.mark.parametrize("name", ["fsdp", "qwen35"])
def test_a_lost_file_is_refused(convert, tmp_path, name):
    source = with_settings(name, tmp_path / "in")
    next(source.glob("__1_*.distcp")).unlink()
    assert "missing" in convert(source, "--assets", fixture_of(name), code=3).err


def test_the_layer_for_multi_token_prediction_of_qwen(convert, tmp_path, out):
    weights = load_file(fixture_of("qwen3next") / "expected-hf.safetensors")
    last = {n: t.clone() for n, t in weights.items() if n.startswith("model.layers.3.")}
    weights |= {n.replace("model.layers.3", "mtp.layers.0"): t for n, t in last.items()}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{norm}.weight"] = torch.rand(32).bfloat16()
    weights["mtp.fc.weight"] = torch.rand(32, 64).bfloat16()
    source = save_hf(weights, tmp_path / "in", models.config_in(fixture_of("qwen3next")))
    convert(source, "--to", "megatron")
    written = load_dcp(out / "release")
    assert torch.equal(
        written["mtp.layers.0.enorm.weight"], weights["mtp.pre_fc_norm_embedding.weight"]
    )
    convert(out, dest=tmp_path / "back")
    assert_same(exported(tmp_path / "back"), weights)


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
def test_a_critic(convert, tmp_path, out, kind):
    name = f"Qwen3For{kind}Classification"
    critic = models.tiny("qwen3", name, num_labels=1, tie_word_embeddings=True)
    want = models.saved(tmp_path / "hf", critic)
    convert(tmp_path / "hf", "--to", "megatron", dest=tmp_path / "run")
    assert load_dcp(tmp_path / "run/release")["output_layer.weight"].shape == (1, 48)
    (tmp_path / "run/config.json").unlink()
    models.tiny("qwen3", tie_word_embeddings=True).config.save_pretrained(tmp_path / "actor")
    convert(tmp_path / "run", "--assets", tmp_path / "actor")
    assert_same(exported(out), want)
    loaded = getattr(transformers, name).from_pretrained(out)
    assert loaded.config.architectures == [name]
    torch.testing.assert_close(models.logits(loaded), models.logits(critic))


def test_a_layer_for_drafting_goes_whole_or_not_at_all(convert, tmp_path, out):
    model = models.tiny("hy_v3")
    weights = models.saved(tmp_path / "plain", model)
    layer = {n.replace(".1.", ".2.", 1): t.clone() for n, t in weights.items() if "layers.1." in n}
    layer |= {
        f"model.layers.2.{n}.weight": torch.rand(48) for n in ("enorm", "hnorm", "final_layernorm")
    }
    layer["model.layers.2.eh_proj.weight"] = torch.rand(48, 96)
    config = models.config_in(tmp_path / "plain") | {"num_nextn_predict_layers": 1}
    convert(save_hf(weights | layer, tmp_path / "in", config), "--to", "megatron")
    convert(out, dest=tmp_path / "back")
    assert_same(exported(tmp_path / "back"), weights | layer)
    odd = save_hf(
        weights | layer | {"model.layers.2.mlp.own": torch.rand(3)}, tmp_path / "odd", config
    )
    assert "left out" in convert(odd, "--to", "megatron", "--overwrite").warnings[0]
    assert not any(name.startswith("mtp.") for name in load_dcp(out / "release"))


def test_a_critic_with_a_tower(convert, tmp_path, out):
    critic = models.tiny("qwen3_5", "Qwen3_5ForSequenceClassification", num_labels=1)
    models.saved(tmp_path / "hf", critic)
    convert(tmp_path / "hf", "--to", "megatron", dest=tmp_path / "run")
    models.tiny("qwen3_5").config.save_pretrained(tmp_path / "run")
    convert(tmp_path / "run")
    assert models.config_in(out)["architectures"] == ["Qwen3_5ForSequenceClassification"]
    torch.testing.assert_close(exported(out), exported(tmp_path / "hf"))


def test_a_run_of_the_language_model_alone_under_the_releases_config(convert, tmp_path, out):
    text = models.tiny("qwen3_5_text")
    convert(models.step(tmp_path / "in", text), "--to", "megatron", dest=tmp_path / "run")
    models.tiny("qwen3_5").config.save_pretrained(tmp_path / "run")
    convert(tmp_path / "run")
    models.assert_same_logits(out, text)


def test_bridges_settings_for_a_frozen_tower_are_known(convert, tmp_path, out):
    source = with_settings("qwen3vl", tmp_path / "in", freeze_vision_model=True, head_dim=16)
    convert(source, "--assets", fixture_of("qwen3vl"))
    assert_same(exported(out), load_file(fixture_of("qwen3vl") / "expected-hf.safetensors"))


@pytest.mark.parametrize(("types", "want"), [("FFFF", (1, 0)), ("FFSF", (2, 2)), ("FSFF", None)])
def test_shared_indexers(convert, tmp_path, out, types, want):
    model = models.tiny("glm_moe_dsa", num_hidden_layers=4, index_topk_pattern=types)
    convert(models.step(tmp_path / "in", model), "--to", "megatron", code=0 if want else 2)
    if want:
        args = torch.load(out / "release/common.pt", weights_only=False)["args"]
        assert (args.dsa_indexer_topk_freq, args.dsa_indexer_skip_topk_offset) == want


def test_slimes_spec_holds_transformers_own_modules(convert, tmp_path, out):
    fixture, source = fixture_of("qwen3next"), tmp_path / "in"
    want, (state, _) = load_file(fixture / "expected-hf.safetensors"), weights_in(fixture / STEP)
    state = {n: t for n, t in state.items() if not re.match(r"decoder.layers.[012].self_att", n)}
    for name, tensor in want.items():
        if found := re.fullmatch(r"model.(layers.[012]).((linear_attn|input_layernorm).*)", name):
            state[f"decoder.{found[1]}.self_attention.{found[2]}"] = tensor
    spec = ["slime_plugins.models.qwen3_next", "get_qwen3_next_spec"]
    with_settings("qwen3next", source, spec=spec, linear_num_key_heads=16)
    for file in (*source.glob("*.distcp"), source / ".metadata"):
        file.unlink()
    torch.distributed.checkpoint.save(state, checkpoint_id=source, no_dist=True)
    (source / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    convert(source, "--assets", fixture)
    torch.testing.assert_close(exported(out), want, atol=0, rtol=0, check_dtype=False)


def test_the_experts_of_megatron_fsdp(convert, tmp_path, out):
    fixture, source, state = fixture_of("glm5"), tmp_path / "in", {}
    for name, tensor in weights_in(fixture / STEP)[0].items():
        own = f"model.module.{name}".replace("experts.experts", "experts")
        for number, expert in enumerate(tensor if "experts.experts" in name else ()):
            halves = zip(("_w", "_v"), expert.chunk(2), strict=True)
            state |= {
                f"{own}{number}{end}": t for end, t in (halves if "fc1" in name else [("", expert)])
            }
        state |= {} if "experts.experts" in name else {own: tensor}
    torch.distributed.checkpoint.save(state, checkpoint_id=source, no_dist=True)
    shutil.copy(fixture / STEP / "run_config.yaml", source)
    convert(source, "--assets", fixture)
    want = load_file(fixture / "expected-hf.safetensors")
    torch.testing.assert_close(exported(out), want, atol=0, rtol=0, check_dtype=False)


def test_another_family_needs_the_users_own_rules(convert, tmp_path, out):
    """Seed-OSS has no family file, and has a Llama's tensors."""
    model = models.tiny("llama")
    convert(models.step(tmp_path / "in", model), "--to", "megatron", dest=(run := tmp_path / "run"))
    config = models.config_in(run) | {
        "model_type": "seed_oss",
        "architectures": ["SeedOssForCausalLM"],
    }
    config |= {"attention_bias": False, "attention_out_bias": False}
    (run / "config.json").write_text(json.dumps(config))
    assert "--source-names" in convert(run, code=2).err
    layer, ours = "decoder.layers.{layer}.", "model.layers.{layer}."
    names = {
        "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
        "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
        "self_attention.linear_proj": "self_attn.o_proj",
        "mlp.linear_fc2": "mlp.down_proj",
    }
    rules = [{"native": layer + native, "published": ours + new} for native, new in names.items()]
    rules += [
        {"native": "embedding.word_embeddings", "published": "model.embed_tokens"},
        {"native": "decoder.final_layernorm", "published": "model.norm"},
        {"native": "output_layer", "published": "lm_head"},
        {
            "native": f"{layer}mlp.linear_fc1",
            "published": [f"{ours}mlp.{x}_proj" for x in ("gate", "up")],
        },
        {
            "native": f"{layer}self_attention.linear_qkv",
            "published": [f"{ours}self_attn.{x}_proj" for x in "qkv"],
            "groups": "num_key_value_heads",
            "shares": ["num_attention_heads", "num_key_value_heads", "num_key_value_heads"],
        },
    ]
    (tmp_path / "names.json").write_text(json.dumps({"rules": rules, "interleaved": False}))
    convert(run, "--source-names", tmp_path / "names.json")
    assert_same(exported(out), model.state_dict())


def test_the_docs_table_is_that_of_the_command(cli):
    page = (FIXTURES.parents[1] / "docs/families.md").read_text()
    assert cli("families").out in page
    listed = cli("families", "--json").json["families"]
    assert (listed["qwen3_5"]["megatron"], listed["phi3"]["megatron"]) == (["read", "write"], [])
