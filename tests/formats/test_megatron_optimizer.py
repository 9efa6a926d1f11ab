"""Megatron's own optimizer resumes from what we write, and we move what it then saves."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import ckptcore
from tests.support import megatron_training, ranks, resuming, training
from tests.support.resuming import AFTER, BEFORE, losses_in, never_stopped
from tests.support.tensors import FIXTURES, assert_same, load_dcp, under

TP, EP = "tensor_model_parallel_size", "expert_model_parallel_size"
LIVE = ("--to", "dcp", "--names", "live")
# Per case: the model, the job, Megatron's arguments, and whether it has many buckets.
CASES = {
    "tp": ("llama", {}, {TP: 2}, False),
    "tied, in buckets": ("tied", {}, {TP: 2}, True),
    "ep": ("moe", {}, {EP: 2}, True),
    "experts on one rank": ("moe", {"expert_parallel": False}, {}, False),
}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("megatron"), []
    for case, (name, job, arguments, has_buckets) in CASES.items():
        optimizer = resuming.adamw(model := resuming.build(name))
        training.steps(model, optimizer, BEFORE)
        source = folder / f"{case} source"
        dcp.save(training.state_of(model, optimizer), checkpoint_id=source, no_dist=True)
        model.config.save_pretrained(source)
        job = job | {"to": "megatron", "select": "all", "layer_spec": "local", "verify": "source"}
        ckptcore.convert(job | {"source": source, "dest": folder / case})
        jobs.append((folder / case, arguments, has_buckets))
    ranks.run(megatron_training.resume, 4, jobs)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_megatron_has_the_next_losses(resumed, case):
    assert losses_in(resumed / case) == pytest.approx(never_stopped(CASES[case][0]), 1e-4)


SAVES = [(case, "dp_reshardable") for case in CASES]
SAVES += [(case, "fully_reshardable") for case in CASES if case != "ep"]


@pytest.mark.parametrize(("case", "kind"), SAVES)
def test_torch_goes_on_from_megatrons_save(convert, resumed, out, case, kind):
    assets = ("--assets", resumed / f"{case} source")
    convert(resumed / f"{case} {kind}", *LIVE, *assets, "--verify", "source")
    optimizer = resuming.adamw(model := resuming.build(CASES[case][0], 9), lr=1.0)
    dcp.load(state := training.state_of(model, optimizer), checkpoint_id=out, no_dist=True)
    dcp.state_dict.set_optimizer_state_dict(model, optimizer, state["optimizer"])
    want = never_stopped(CASES[case][0], steps=BEFORE + AFTER)
    assert training.steps(model, optimizer, AFTER) == pytest.approx(want, 1e-3)


def test_masters_that_megatron_has_shifted_are_refused(convert, resumed):
    saved = load_dcp(source := resumed / "ep fully_reshardable")
    key = "embedding.word_embeddings.weight"
    assert not torch.equal(saved[f"optimizer.state.param.{key}"], saved[key])
    said = convert(source, *LIVE, "--assets", resumed / "ep source", code=3).err
    assert "does not round to that weight" in said


def test_bridges_buckets_in_bf16(convert, out):
    fixture = FIXTURES / "bridge-buckets"
    convert(fixture / "checkpoint", *LIVE, "--assets", fixture)
    got, config = load_dcp(out), AutoConfig.from_pretrained(fixture)
    expected = load_file(fixture / "expected-optimizer.safetensors")
    for slot in ("master", "exp_avg", "exp_avg_sq"):
        own = {n.removesuffix(f".{slot}"): t for n, t in expected.items() if n.endswith(f".{slot}")}
        kind = type(AutoModelForCausalLM.from_config(config))
        want = kind.from_pretrained(None, config=config, state_dict=own, dtype=torch.float32)
        for name, tensor in want.state_dict().items():
            key = f"model.{name}" if slot == "master" else f"optimizer.state.{name}.{slot}"
            assert torch.equal(got[key], tensor), key


def test_verls_optimizer_beside_hugging_face_weights(convert, tmp_path, out):
    convert(FIXTURES / "verl-megatron" / "checkpoint", *LIVE, "--verify", "source")
    convert(
        FIXTURES / "verl-megatron" / "checkpoint", *LIVE, "--select=model", dest=tmp_path / "bf16"
    )
    masters, weights = under("model.", load_dcp(out)), load_dcp(tmp_path / "bf16")
    assert_same({name: master.bfloat16() for name, master in masters.items()}, weights)
    assert not any(torch.equal(masters[name], weights[name].float()) for name in weights)


def edited(resumed, folder, edit):
    """Megatron's buckets, saved again by torch after an edit of the tensors."""
    source = resumed / "experts on one rank dp_reshardable"
    stored = dcp.FileSystemReader(source).read_metadata().state_dict_metadata
    values = {name: None for name in stored if "/shard_" in name and name.startswith("optimizer.")}
    dcp.load(values, checkpoint_id=source, no_dist=True)
    edit(tensors := {n: t for n, t in load_dcp(source).items() if torch.is_tensor(t)})
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(tensors | values, checkpoint_id=folder, planner=planner, no_dist=True)
    for name in ("common.pt", "metadata.json"):
        shutil.copy(source / name, folder)
    return folder, *LIVE, "--assets", resumed / "experts on one rank source"


@pytest.mark.parametrize(("element", "code"), [(0, 2), (300, 3)])
def test_a_master_that_is_not_its_weight_is_refused(convert, resumed, tmp_path, element, code):
    def change(tensors):
        tensors["output_layer.weight"].view(-1)[element] += 1

    assert "master" in convert(*edited(resumed, tmp_path / "in", change), code=code).err


def test_equal_weights_cannot_be_told_apart(convert, resumed, tmp_path):
    def repeat(tensors):
        norms = tensors["decoder.layers.self_attention.q_layernorm.weight"]
        norms[0] = norms[1]

    assert "told apart" in convert(*edited(resumed, tmp_path / "in", repeat), code=2).err
