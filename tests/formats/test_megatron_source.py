"""Checkpoints of Megatron-LM's own training script, in its folders and in other trainers'."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import ckptcore
from ckptcore.formats.dcp import source as dcp_source
from ckptcore.models.config.restate import restate
from ckptcore.models.evidence import text_settings_of
from ckptcore.models.family import family_of, model_types
from ckptcore.tensors.deferred import Deferred
from tests.support import models
from tests.support.megatron import with_args
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp

ALL = sorted(FIXTURES.glob("megatron-*"))
LLAMA, MOE = FIXTURES / "megatron-llama-tp2-pp2", FIXTURES / "megatron-qwen3moe-ep2"
STEP = "checkpoint/iter_0000010"
each_fixture = pytest.mark.parametrize("fixture", ALL, ids=lambda path: path.name)


def expected(fixture):
    return load_file(fixture / "expected-hf.safetensors")


def assert_gives_megatrons_logits(model, fixture):
    want = load_file(fixture / "expected-logits.safetensors")
    with torch.no_grad():
        got = model.eval()(want["input_ids"]).logits
    torch.testing.assert_close(got, want["logits"], atol=1e-4, rtol=1e-4)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@each_fixture
def test_the_trainers_weights_and_logits(convert, cli, tmp_path, out, fixture):
    source, config = fixture / "checkpoint", models.config_in(fixture)
    result = convert(source, "--assets", fixture, "--verify", "source", "--json").json
    assert (result["loads"], result["warnings"]) == (True, [])
    assert_same(exported(out), expected(fixture))
    cli("diff", source, out)

    options = [f"--set={key}={config[key]}" for key in ("vocab_size", "model_type")]
    convert(source, *options[: 1 + (config["model_type"] == "llama")], "--overwrite")
    assert models.config_in(out)["model_type"] == config["model_type"]
    assert_gives_megatrons_logits(loaded(out), fixture)

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(fixture)).float()
    ckptcore.load_into(model.state_dict(), source, assets=fixture)
    assert_same(model.state_dict(), loaded(out).state_dict())
    convert(source, "--assets", fixture, "--average", out, dest=tmp_path / "mean")
    assert_same(exported(tmp_path / "mean"), expected(fixture))


@pytest.mark.parametrize("fixture", [path for path in ALL if "legacy" not in path.name])
def test_we_write_the_keys_that_transformer_engine_saved(convert, tmp_path, out, fixture):
    convert(fixture / "checkpoint", "--assets", fixture, dest=tmp_path / "hf")
    convert(tmp_path / "hf", "--to", "megatron")
    theirs = ckptcore.open_checkpoint(fixture / "checkpoint")
    ours = dcp.FileSystemReader(out / "release").read_metadata().state_dict_metadata
    wanted = {
        n for n in (*theirs.tensors, *theirs.values) if n.startswith(("decoder", "emb", "out"))
    }
    assert wanted <= ours.keys()
    assert all("_extra_state" in name for name in ours.keys() - wanted)


def test_what_the_arguments_leave_open_is_asked_for(convert, cli):
    error = convert(LLAMA / "checkpoint", code=2).err
    assert "--set model_type=... (llama or mistral)" in error and "--set vocab_size" in error
    assert "iteration 10, tp 2, pp 2" in cli("inspect", LLAMA / "checkpoint").out


@pytest.mark.parametrize(
    "change",
    [
        {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 4},
        {"rope_theta": 1e4},
        {"rms_norm_eps": 1e-5},
        {"norm_topk_prob": False},
        {"num_experts_per_tok": 3},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"tie_word_embeddings": True},
        {"use_sliding_window": True},
        {"hidden_act": "gelu"},
        {"vocab_size": 40},
        {"vocab_size": 49},
    ],
)
def test_a_config_that_contradicts_the_run(convert, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(models.config_in(MOE) | change))
    assert next(iter(change)) in convert(MOE / "checkpoint", "--assets", tmp_path, code=3).err


def test_a_release_without_windows_had_none(convert):
    config = ["--assets", LLAMA, "--set", "model_type=mistral", "--set", "sliding_window=3"]
    config += ["--set", 'architectures=["MistralForCausalLM"]']
    assert "sliding_window, which is null" in convert(LLAMA / "checkpoint", *config).err


def test_the_model_alone_gets_other_names(convert):
    options = ("--assets", MOE, "--to", "dcp", "--names", "live")
    assert convert(MOE / "checkpoint", *options, "--select", "model", "--json").json["loads"]


@pytest.mark.parametrize(
    ("weights", "settings", "key", "config"),
    [
        ("iter_0000010", "iter_0000010/run_config.yaml", "model", "."),  # Megatron-Bridge
        ("weights", "context/model.yaml", "config", "."),  # NeMo 2
        ("dist_ckpt", "transformer_config.json", None, "huggingface"),  # verl
    ],
)
def test_other_trainers_folders(convert, tmp_path, out, weights, settings, key, config):
    args = with_args(MOE, step := (run := tmp_path / "run") / weights)
    torch.save({}, step / "common.pt")
    args |= {"num_moe_experts": args.pop("num_experts"), "gated_linear_unit": args.pop("swiglu")}
    if weights == "weights":
        tensors = {f"module.{name}": tensor for name, tensor in load_dcp(step).items()}
        save_dcp({n: t for n, t in tensors.items() if "/" not in n}, step)
    for folder in ((run / settings).parent, run / config):
        folder.mkdir(exist_ok=True)
    shutil.copy(MOE / "config.json", run / config)
    for topk, code in ((3, 3), (2, 0)):
        args["moe_router_topk"] = topk
        (run / settings).write_text(yaml.safe_dump({key: args}) if key else json.dumps(args))
        convert(run, code=code)
    assert_same(exported(out), expected(MOE))


def test_the_tracker_is_followed_and_an_unfinished_save_refused(convert, tmp_path, out):
    run = shutil.copytree(MOE / "checkpoint", tmp_path / "run")
    shutil.copytree(MOE / STEP, run / "iter_0000020", ignore=lambda *_: ["metadata.json"])
    assert "writes last" in convert(run / "iter_0000020", "--assets", MOE, code=3).err
    (run / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf10\r\n")
    assert convert(run, "--assets", MOE, "--json").json["source"].endswith("iter_0000010")


@pytest.mark.parametrize(
    "model_type", [t for t in model_types() if "megatron" in family_of(t).namings]
)
def test_the_defaults_are_those_of_transformers(model_type):
    """A config that states nothing computes what one with all of transformers' defaults does."""
    family = family_of(model_type)
    full = AutoConfig.for_model(family.model_type).to_dict()
    assert text_settings_of({"model_type": family.model_type}) == text_settings_of(restate(full))
    stated = json.dumps(restate(full))
    unstated = [
        k for k in family.text.settings if f'"{family.text.spellings.get(k, k)}"' not in stated
    ]
    assert set(unstated) <= {"mrope_section"}  # whose default is in the model's code


def test_the_optimizers_metadata_is_read_only_if_it_is_used(convert, monkeypatch, trained, out):
    monkeypatch.setattr(dcp_source, "_SMALL", 0)
    source = trained / "checkpoint"
    places = pickle.loads((source / ".metadata").read_bytes()).storage_data
    entry = ckptcore.storage.store(str(source)).stat(str(source / ".metadata"))
    kept = dcp_source.dcp_metadata.load(entry, dcp_source.is_optimizer_slot)["storage_data"]
    assert len(kept) < len(places) / 2
    tensors = ckptcore.open_checkpoint(source).tensors
    moment = next(tensor for name, tensor in tensors.items() if name.endswith("exp_avg"))
    assert isinstance(moment._node, Deferred) and moment.parts
    convert(source, "--to", "dcp", "--ranks", 2, "--verify", "source")
    got, want = (
        {n: t for n, t in load_dcp(f).items() if torch.is_tensor(t)} for f in (out, source)
    )
    assert_same(got, want)
