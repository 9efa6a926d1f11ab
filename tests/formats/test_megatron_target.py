"""What the real megatron-core makes of our checkpoints, and we of those that it then saves."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import ckptcore
from tests.support import megatron, models, ranks
from tests.support.tensors import assert_same, exported

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
EP, ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"
VPP = "virtual_pipeline_model_parallel_size"
LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 4096, "rope_theta": 1e4}
LONE_MSCALE = YARN | {"mscale": 0.707, "mscale_all_dim": 0.0}  # which transformers ignores
LONG = {"max_position_embeddings": 163840}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
DEEPSEEK |= {"rope_parameters": YARN, **LONG}

# Per case: the model type, its settings, and Megatron's.
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3, **LONG}, {}),
    "llama tp": ("llama", {"attention_bias": True, "mlp_bias": True}, {TP: 2}),
    "llama stages": ("llama", {"num_hidden_layers": 8}, {TP: 2, PP: 2, VPP: 2}),
    "uneven": ("llama", {"num_hidden_layers": 5}, {PP: 2, "num_layers_in_first_pipeline_stage": 1}),
    "mistral": ("mistral", {"sliding_window": 5}, {TP: 2}),
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True}, {TP: 2}),
    "qwen3 interleaved": ("qwen3", {}, {TP: 2, "rotary_interleaved": True}),
    "glm interleaved": ("glm4_moe", {"use_qk_norm": True}, {"rotary_interleaved": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}, {EP: 4}),
    "qwen2 moe": ("qwen2_moe", {"num_experts": 4}, {EP: 2}),
    "qwen3 moe": ("qwen3_moe", {"num_experts": 4}, {TP: 2, EP: 2}),
    "qwen3 moe, whole experts": ("qwen3_moe", {"num_experts": 4}, {TP: 2, EP: 4, ETP: 1}),
    "qwen3 moe stages": ("qwen3_moe", {"num_experts": 4}, {PP: 2, EP: 2}),
    "glm": ("glm4_moe", {"n_routed_experts": 4, "attention_bias": True}, {EP: 2}),
    "deepseek": ("deepseek_v3", DEEPSEEK, {EP: 2}),
    "deepseek tp": ("deepseek_v3", DEEPSEEK, {TP: 2}),
    "deepseek, lone mscale": ("deepseek_v3", DEEPSEEK | {"rope_parameters": LONE_MSCALE}, {}),
    "deepseek mtp": ("deepseek_v3", DEEPSEEK, {TP: 2, EP: 2}),
}
CORE = ("llama stages", "qwen3 interleaved", "qwen3 moe", "deepseek")  # the others are slow


def with_extra_layer(folder):
    """A layer for one further token, as DeepSeek publishes it. transformers has none."""
    tensors = exported(folder)
    extra = {n.replace("layers.1.", "layers.2."): t + 1 for n, t in tensors.items() if "rs.1." in n}
    shapes = {"enorm": [48], "hnorm": [48], "shared_head.norm": [48], "eh_proj": [48, 96]}
    extra |= {f"model.layers.2.{name}.weight": torch.rand(size) for name, size in shapes.items()}
    save_file(tensors | extra, folder / "model.safetensors")


def run_megatron(root, cases):
    jobs = []
    for case in cases:
        model_type, settings, changes = CASES[case]
        settings = {"moe_intermediate_size": 12} | settings  # a multiple of 4, for grouped_mm
        models.tiny(model_type, **settings).save_pretrained(folder := root / case / "hf")
        if "mtp" in case:
            with_extra_layer(folder)
        job = {"to": "megatron", "layer_spec": "local", "verify": "source"}
        assert ckptcore.convert({"source": folder, "dest": root / case / "start", **job}).loads
        jobs.append((root / case / "start", root / case, changes))
    ranks.run(megatron.run, 4, jobs)
    return root


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_megatron(tmp_path_factory.mktemp("megatron"), CORE)


@pytest.fixture(scope="module")
def more_runs(tmp_path_factory):
    return run_megatron(tmp_path_factory.mktemp("megatron"), [c for c in CASES if c not in CORE])


@pytest.fixture
def folder(request, case):
    return request.getfixturevalue("runs" if case in CORE else "more_runs") / case


def slow_unless_core(case, *more):
    return pytest.param(case, *more, marks=() if case in CORE else pytest.mark.slow)


def logits(folder):
    return models.logits(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("case", [slow_unless_core(case) for case in CASES])
def test_there_and_back(convert, folder, tmp_path, out, case):
    is_other_model = "interleaved" in case
    theirs = torch.load(folder / "logits.pt") if (folder / "logits.pt").exists() else None
    assert (theirs is None) == (PP in CASES[case][2] or "mtp" in case)
    if theirs is not None:
        assert torch.allclose(theirs, logits(folder / "hf"), atol=1e-4) != is_other_model
    convert(folder / "legacy", "--assets", folder / "hf", "--to", "megatron", dest=tmp_path / "new")
    for source in (folder / "dist", folder / "legacy", tmp_path / "new"):
        convert(source, "--assets", folder / "hf", "--verify", "source", "--overwrite")
        if is_other_model:
            torch.testing.assert_close(logits(out), theirs, atol=1e-4, rtol=1e-4)
        else:
            assert_same(exported(out), exported(folder / "hf"))

    model_type = (
        ["--set", "model_type=llama"] if case in ("llama", "uneven", "llama stages") else []
    )
    convert(folder / "dist", *model_type, "--overwrite")
    assert models.config_in(out)["model_type"] == CASES[case][0]
    want = theirs if is_other_model else logits(folder / "hf")
    torch.testing.assert_close(logits(out), want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        slow_unless_core("llama stages", "mp_rank_01_*", "tensor rank 1 of 2"),
        slow_unless_core("qwen3 moe stages", "mp_rank_00_001_*", "pipeline stage 1 of 2"),
        slow_unless_core("mixtral", "mp_rank_00_003", "expert rank 3 of 4"),
    ],
)
def test_a_lost_legacy_rank_is_named(convert, folder, tmp_path, case, lost, words):
    step = folder / "legacy/iter_0000007"
    for rank in set(step.iterdir()) - set(step.glob(lost)):
        (tmp_path / rank.name).symlink_to(rank)
    assert words in convert(tmp_path, code=3).err


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "words"),
    [
        ("llama", {"rope_parameters": YARN, **LONG}, [], "rope_scaling"),
        ("llama", {"attention_bias": True}, [], "attention_bias"),
        ("glm4_moe", {}, ["--layer-keys", "stacked"], "cannot stack"),
        ("llama", {}, ["--names", "live"], "writes Megatron's names"),
        ("gemma", {}, [], "not known for the model type gemma"),
    ],
)
def test_what_megatron_would_compute_otherwise(
    convert, tmp_path, model_type, settings, options, words
):
    source = models.step(tmp_path / "in", models.tiny(model_type, **settings))
    assert words in convert(source, "--to", "megatron", *options, code=2).err


def test_added_tokens_are_not_taken_for_padding(convert, tmp_path):
    source = models.step(tmp_path / "in", models.tiny("llama", vocab_size=37), vocab_size=30)
    assert "--set vocab_size=37" in convert(source, "--to", "megatron", code=3).err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mscale": 0.707, "mscale_all_dim": 0.0}, "scales attention"),
        ({"mscale": 0.0}, "scales attention"),
        ({"rope_type": "rope", "rotary_percent": 0.5, "mscale_all_dim": 0.0}, "partial_rotary"),
    ],
)
def test_latent_attention_that_transformers_lacks(convert, runs, tmp_path, change, words):
    source = shutil.copytree(runs / "deepseek/start", tmp_path / "in") / "release"
    common = torch.load(source / "common.pt", weights_only=False)
    vars(common["args"]).update(change)
    torch.save(common, source / "common.pt")
    assert words in convert(source, code=3).err


def test_chunks_are_per_layer_and_expert_and_spread(convert, runs, out):
    convert(runs / "qwen3 moe/hf", "--to", "megatron")
    tensors = ckptcore.open_checkpoint(out).tensors
    parts = tensors["decoder.layers.mlp.experts.experts.linear_fc1.weight"].parts
    assert {part.shape for part in parts} == {(1, 1, 24, 48)}
    assert len({part.file for part in parts}) == 8
    convert(runs / "qwen3 moe/hf", "--to", "megatron", "--layer-keys", "per-layer", "--overwrite")
    assert "decoder.layers.1.pre_mlp_layernorm.weight" in ckptcore.open_checkpoint(out).tensors
    assert (
        json.loads((out / "release/metadata.json").read_text())["sharded_backend"] == "torch_dist"
    )


def test_zero_centred_norms(convert, runs, tmp_path, out):
    """Only Transformer Engine has them, so a plain run's files are changed to mean the same."""
    folder, source = runs / "qwen3 moe", tmp_path / "in"
    for path in shutil.copytree(folder / "legacy", source).rglob("*.pt"):
        saved = torch.load(path, weights_only=False)
        saved["args"].layernorm_zero_centered_gamma = True
        saved["model"] |= {n: t - 1 for n, t in saved["model"].items() if n.endswith("norm.weight")}
        torch.save(saved, path)
    convert(source, "--to", "megatron", dest=tmp_path / "new")
    stored = ckptcore.open_checkpoint(tmp_path / "new").tensors["decoder.final_layernorm.weight"]
    assert torch.equal(stored.read(), saved["model"]["decoder.final_layernorm.weight"])
    for each in (source, tmp_path / "new"):
        convert(each, "--verify", "source", "--overwrite")
        torch.testing.assert_close(logits(out), logits(folder / "hf"), atol=1e-4, rtol=1e-4)
