"""--names beside the other options."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import ckptcore
from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp, save_hf

EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture
def mixtral():
    return models.tiny("mixtral")


@pytest.fixture
def source(tmp_path, mixtral):
    return models.step(tmp_path / "in", mixtral)


@pytest.fixture
def published(tmp_path, mixtral):
    return models.saved(tmp_path / "saved", mixtral)


def test_patterns_see_the_exports_names_only(convert, source, out):
    assert "published names are like" in convert(source, "--include", "*.1.mlp.*", code=2).err
    convert(source, "--include", "*.1.mlp.*", "--names", "live")
    assert exported(out).keys() == {
        FUSED,
        FUSED.replace("gate_up", "down"),
        "model.layers.1.mlp.gate.weight",
    }


def test_a_rename_follows_the_filters(convert, source, published, out):
    convert(source, "--include", EXPERT, "--rename", "w3=up")
    assert_same(exported(out), {EXPERT.replace("w3", "up"): published[EXPERT]})


def test_a_tied_head_is_there_only_under_the_names_that_store_it(convert, tmp_path, out):
    model = models.tiny("llama", tie_word_embeddings=True)
    source = models.step(tmp_path / "in", model)
    assert "tied to model.embed_tokens" in convert(source, "--include", "lm_head.*", code=2).err
    convert(source, "--include", "lm_head.*", "--names", "live")
    assert_same(exported(out), {"lm_head.weight": model.lm_head.weight})


def test_a_dry_run_lists_the_resulting_names(convert, source, published):
    assert f"  {EXPERT}  float32 [20, 48]" in convert(source, "--dry-run").out
    assert convert(source, "--dry-run", "--json").json["contents"].keys() == published.keys()


@pytest.mark.parametrize("model_type", ["llama", "bert", "t5", "gpt2", "mixtral"])
@pytest.mark.parametrize("prefix", ["model.", "net.", "_forward_module.model.", "0.model."])
def test_a_wrappers_prefix_goes(convert, tmp_path, out, model_type, prefix):
    model = models.tiny(model_type)
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    source = models.step(tmp_path / "in", model, state)
    assert not convert(source).warnings
    assert_same(exported(out), models.saved(tmp_path / "saved", model))
    if prefix == "net.":
        stored = tmp_path / "stored"
        assert "does not load" in convert(source, "--names", "stored", dest=stored).err
        assert_same(exported(stored), state)


def test_a_prefix_that_a_rename_adds_stays(convert, tmp_path, out):
    model = models.tiny("llama")
    convert(models.step(tmp_path / "in", model), "--rename", "^=net.")
    assert_same(exported(out), {f"net.{n}": t for n, t in model.state_dict().items()})


def test_two_models_behind_prefixes_are_listed(convert, tmp_path, out):
    a, b = models.tiny("llama"), models.tiny("llama", seed=1)
    state = {
        f"{p}.{n}": t for p, m in (("policy", a), ("ref", b)) for n, t in m.state_dict().items()
    }
    source = models.step(tmp_path / "in", a, state)
    assert "model.policy., model.ref." in convert(source, code=2).err
    convert(source, "--select", "model.ref.")
    assert_same(exported(out), b.state_dict())


@pytest.mark.parametrize("names", ["published", "live", "stored"])
@pytest.mark.parametrize("options", [(), ("--split-experts",)])
def test_a_per_expert_diff_on_a_fused_base(convert, source, mixtral, tmp_path, out, names, options):
    diff = save_hf({EXPERT: torch.ones(20, 48)}, tmp_path / "diff")
    if options and names == "live":
        assert "--split-experts" in convert(source, "--names", names, *options, code=2).err
        return
    convert(source, "--diff", diff, "--names", names, *options, "--verify", "source")
    mixtral.state_dict()[FUSED][2, 20:] += 1
    is_split = options or names == "published"
    want = models.saved(tmp_path / "saved", mixtral) if is_split else mixtral.state_dict()
    assert_same(exported(out), want)


def test_an_average_across_namings_is_rounded_once(convert, tmp_path, out):
    a, b = (models.tiny("qwen3_moe", seed=seed).bfloat16() for seed in (0, 1))
    b.save_pretrained(tmp_path / "b")
    convert(tmp_path / "b", "--to", "dcp", "--names", "torchtitan", dest=tmp_path / "titan")
    for other in ("b", "titan"):
        options = ("--average", tmp_path / other, "--names", "live", "--dtype", "fp32")
        convert(models.step(tmp_path / "a", a), *options, "--overwrite", "--verify", "source")
        pairs = zip(a.state_dict().items(), b.state_dict().values(), strict=True)
        assert_same(exported(out), {n: (x.float() + y.float()) / 2 for (n, x), y in pairs})


@pytest.mark.parametrize("is_live", [False, True])
def test_an_adapter_on_names_that_differ_from_the_files(convert, tmp_path, out, is_live):
    base = models.tiny("vit")
    base.save_pretrained(tmp_path / "base")
    settings = LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(base), settings)
    tuned.save_pretrained(tmp_path / "lora")
    source = models.step(tmp_path / "in", base) if is_live else tmp_path / "base"
    convert(source, "--lora", tmp_path / "lora", "--verify", "source")
    want = models.saved(tmp_path / "merged", tuned.merge_and_unload())
    torch.testing.assert_close(exported(out), want)


def test_diff_finds_a_change_across_namings(cli, source, published, tmp_path):
    save_hf(published | {EXPERT: published[EXPERT] + 1}, tmp_path / "saved")
    assert list(cli("diff", source, tmp_path / "saved", "--json", code=1).json["different"]) == [
        EXPERT
    ]


def test_names_inside_a_whole_state(convert, mixtral, published, tmp_path, out):
    moments = {"state": {EXPERT: {"exp_avg": torch.ones(20, 48)}}}
    source = save_dcp({"model": published, "optimizer": moments, "step": 3}, tmp_path / "state")
    mixtral.config.save_pretrained(source)
    assert "--names live" in convert(source, "--to", "dcp").out
    refusals = {"colossal": "would not load with the renamed", "dcp": "no group has the parameter"}
    for target, refusal in refusals.items():
        options = ("--to", target, "--names", "live", "--overwrite", "--verify", "source")
        assert refusal in convert(source, *options, code=2).err
        convert(source, *options, "--exclude", "optimizer.*")
    want = {f"model.{name}": tensor for name, tensor in mixtral.state_dict().items()}
    got = load_dcp(out)
    assert got.pop("step") == 3
    assert_same(got, want)


@pytest.mark.parametrize(("target", "names"), [("hf", "torchtitan"), ("meta", "published")])
def test_names_that_the_targets_loaders_do_not_take(convert, cli, tmp_path, out, target, names):
    source = models.step(tmp_path / "in", models.tiny("llama", vocab_size=38))
    ranks = ("--ranks", 2) if target == "meta" else ()
    outcome = convert(source, "--to", target, "--names", names, *ranks, "--json")
    assert outcome.json["loads"] is False and "does not load" in outcome.err
    cli("diff", source, out)


def test_a_rank_loads_its_own_experts_from_published_files(mixtral, published, tmp_path):
    want = mixtral.state_dict()[FUSED].chunk(2)[1]
    state = {FUSED: torch.zeros_like(want)}
    experts = ckptcore.ChunkSpec(dim=0, placements=["rank:0", "rank:1"])
    ckptcore.load_into(state, tmp_path / "saved", sharding=experts, rank=1, strict=False)
    assert torch.equal(state[FUSED], want)


def test_what_transformers_keeps_in_fp32_is_not_cast(convert, tmp_path, out):
    model = models.tiny("deepseek_v3")
    model.save_pretrained(tmp_path / "in")
    loaded = type(model).from_pretrained(tmp_path / "in", dtype=torch.bfloat16)
    want = models.saved(tmp_path / "saved", loaded)
    assert torch.float32 in {tensor.dtype for tensor in want.values()}
    for source in (tmp_path / "in", models.step(tmp_path / "step", model)):
        assert "keeps them in fp32" in convert(source, "--dtype", "bf16", "--overwrite").out
        assert_same(exported(out), want)
    titan = FIXTURES / "titan-deepseek-v3"
    convert(
        titan / "checkpoint", "--assets", titan, "--dtype", "bf16", "--to", "dcp", "--overwrite"
    )
    name = "layers.1.moe.expert_bias_E"
    assert torch.equal(load_dcp(out)[name], load_file(titan / "expected.safetensors")[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_t5s_output_layers_stay_in_fp32_for_fp16_alone(convert, tmp_path, out, dtype):
    (model := models.tiny("t5")).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", "--dtype", dtype)
    loaded = type(model).from_pretrained(tmp_path / "in", dtype=dtype)
    assert_same(exported(out), models.saved(tmp_path / "saved", loaded))


def test_keep_dtype_takes_either_naming(convert, source, published, out):
    globs = ("--keep-dtype", "*.block_sparse_moe.gate.*", "--keep-dtype", "*.experts.down_proj")
    convert(source, "--dtype", "bf16", *globs)
    kept = (".gate.weight", ".w2.weight")
    assert_same(
        exported(out), {n: t if n.endswith(kept) else t.bfloat16() for n, t in published.items()}
    )
    assert "matches nothing" in convert(source, "--dtype", "bf16", "--keep-dtype", "no", code=2).err


@pytest.mark.parametrize("target", ["dcp", "colossal"])
def test_a_published_model_gets_the_names_that_a_trainer_loads(convert, tmp_path, out, target):
    model = models.tiny("mixtral", tie_word_embeddings=True)
    save_hf(
        models.saved(tmp_path / "hub", model) | {"loss.weight": torch.ones(1)}, tmp_path / "hub"
    )
    result = convert(tmp_path / "hub", "--to", target, "--exclude", "loss.*", "--json").json
    assert (result["names"], result["loads"]) == ("live", True)
    if target == "dcp":
        assert_same(load_dcp(out), model.state_dict())


@pytest.mark.parametrize("target", ["hf", "dcp"])
def test_stored_names_add_and_drop_no_tie(convert, tmp_path, target):
    model = models.tiny("llama", tie_word_embeddings=True)
    read = exported if target == "hf" else load_dcp
    once = models.saved(tmp_path / "hub", model)
    sources = {tmp_path / "hub": once, models.step(tmp_path / "step", model): model.state_dict()}
    for source, want in sources.items():
        dest = source.with_suffix(".out")
        convert(source, "--to", target, "--select", "model", "--names", "stored", dest=dest)
        assert_same(read(dest), want)


def test_experts_as_three_stacked_tensors(convert, mixtral, published, tmp_path, out):
    state = mixtral.state_dict()
    for name in [name for name in state if name.endswith("gate_up_proj")]:
        halves = state.pop(name).chunk(2, dim=1)
        state |= {
            name.replace("gate_up", kind): t for kind, t in zip(("gate", "up"), halves, strict=True)
        }
    convert(models.step(tmp_path / "three", mixtral, state))
    assert_same(exported(out), published)
