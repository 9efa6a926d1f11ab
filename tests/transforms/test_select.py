import cProfile
import pstats

import pytest
import torch

import ckptcore
from tests.support.tensors import assert_same, bytes_read, exported, save_dcp, weights

MODEL = {"model.embed.weight": torch.ones(3, 2), "lm_head.weight": torch.zeros(3, 2)}
OTHER = {name: tensor + 5 for name, tensor in MODEL.items()}
OPTIMIZER = {"state": {name: {"exp_avg": tensor + 9} for name, tensor in MODEL.items()}}


def prefixed(prefix, tensors=MODEL):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "state",
    [
        MODEL,
        {"app": {"model": MODEL, "optim": OPTIMIZER}},
        {"state": {"model": MODEL, "optimizers": OPTIMIZER, "step": torch.tensor(1)}},
        {"model": MODEL, "optimizer": OPTIMIZER, "rng": torch.zeros(4), "loss": torch.tensor(1.0)},
        {**MODEL, "optimizer": OPTIMIZER, "train_state": {"step": torch.tensor(1)}},
        {"model": prefixed("module.")},
        {"model": prefixed("_orig_mod.module._fsdp_wrapped_module.")},
        {"policy": MODEL, "optimizer": OPTIMIZER},
        prefixed("app.model."),
        {**prefixed("model."), "optimizer.state.lm_head.weight.exp_avg": torch.ones(1)},
        {"model": {n.replace(".w", "._checkpoint_wrapped_module.w"): t for n, t in MODEL.items()}},
    ],
)
def test_the_model_is_found(convert, tmp_path, out, state):
    convert(save_dcp(state, tmp_path / "in"))
    assert_same(exported(out), MODEL)


@pytest.mark.parametrize(
    "names", [["model.embed.weight", "model.norm.weight"], ["module.weight", "b"]]
)
def test_a_models_own_prefix_stays(convert, tmp_path, out, names):
    state = {name: torch.ones(2) for name in names}
    convert(save_dcp(state, tmp_path / "in"))
    assert_same(exported(out), state)


@pytest.mark.parametrize(
    ("state", "first", "second"),
    [
        ({"model": MODEL, "ema": OTHER}, "model.", "ema."),
        ({"app": {"model": MODEL, "ema_model": OTHER}}, "app.model.", "app.ema_model."),
        ({**MODEL, "model_ema": OTHER}, ".", "model_ema."),
        (
            {"state_dict": prefixed("net.") | prefixed("ema.", OTHER)},
            "state_dict.net",
            "state_dict.ema.",
        ),
        ({"student": MODEL, "teacher": OTHER}, "student.", "teacher."),
    ],
)
def test_two_models_are_listed_for_select(convert, tmp_path, out, state, first, second):
    source = save_dcp(state, tmp_path / "in")
    error = convert(source, code=2).err
    assert "--select" in error and second in error
    for choice, want in ((first, MODEL), (second, OTHER)):
        convert(source, "--select", choice, "--overwrite")
        assert_same(exported(out), want)


def test_the_optimizer_is_named_but_not_read(convert, tmp_path):
    moments = {"state": {"w": {"exp_avg": torch.ones(2**23)}}}
    source = save_dcp({"model": MODEL, "optimizer": moments}, tmp_path / "in")
    convert(source, dest=tmp_path / "warm-up")
    before = bytes_read()
    summary = convert(source).out
    assert bytes_read() - before < 2**20
    assert "2 tensors under model." in summary and "optimizer.state (33.6 MB)" in summary


def test_include_exclude_and_rename(convert, tmp_path, out):
    tensors = weights()
    options = ("--include", "layer[01].*", "--exclude", "layer0*", "--rename", r"layer(\d)=h.\1")
    convert(save_dcp(tensors, tmp_path / "in"), *options)
    assert_same(exported(out), {"h.1.weight": tensors["layer1.weight"]})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--include", "nope*"), "matches nothing"),
        (("--exclude", "nope*"), "matches nothing"),
        (("--rename", "nope=x"), "matches nothing"),
        (("--rename", r"\d="), "would both be named layer.weight"),
        (("--rename", "(=x"), "no valid REGEX=NEW"),
        (("--exclude", "*"), "No tensor"),
        (("--select", "nope"), "matches no tensor"),
    ],
)
def test_wrong_patterns_are_errors(convert, tmp_path, options, words):
    assert words in convert(save_dcp(weights(), tmp_path / "in"), *options, code=2).err


@pytest.mark.parametrize("beside", [{}, {"epoch": 3}, {"optimizer": OPTIMIZER}])
def test_a_models_own_tensors_may_be_named_like_the_trainers(convert, tmp_path, out, beside):
    names = ("scaler.mean", "optim_head.weight", "scheduler.betas", "rng.table", "state.opt.scale")
    model = MODEL | {name: torch.ones(2) for name in names}
    model |= {} if beside else {"scaler": torch.ones(1)}
    torch.save(model | beside, tmp_path / "model.pt")
    convert(tmp_path / "model.pt")
    assert_same(exported(out), model)


def test_selection_is_linear_when_the_optimizers_key_is_unknown(tmp_path):
    def calls(count):
        model = dict.fromkeys((f"layer{i}.weight" for i in range(count)), torch.ones(1))
        moments = {name: {"mu": tensor} for name, tensor in model.items()}
        torch.save({"model": model, "opt_state": moments}, tmp_path / "state.pt")
        with cProfile.Profile() as profile:
            assert len(ckptcore.open_checkpoint(tmp_path / "state.pt", "model").tensors) == count
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 3 * calls(500)
