"""ZeRO checkpoints against the live engine that saved them."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

import ckptcore
from tests.support import ranks, training
from tests.support.tensors import assert_same, exported, load_dcp, under

FROZEN = "model.layers.0.mlp.up_proj.weight"


def train(rank, folder, stages, plain):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    for stage in stages:
        model = training.llama(tie_word_embeddings=not plain)
        want = {}
        if not plain:
            model.register_buffer("seen", torch.tensor([3, 4]))
            model.get_parameter(FROZEN).requires_grad_(False)
            want = {
                "model.seen": model.seen,
                f"model.{FROZEN}": model.get_parameter(FROZEN).bfloat16(),
            }
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [{"params": [p for p in trained.values() if p.ndim == n]} for n in (2, 1)]
        optimizer = torch.optim.AdamW(trained.values() if plain else groups, lr=1e-2)
        zero = {"stage": stage, "reduce_bucket_size": 4096}
        zero |= {"sub_group_size": 1500} if stage == 3 else {"allgather_bucket_size": 4096}
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "bf16": {"enabled": True},
            "zero_optimization": zero,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for _ in range(2):
            engine.backward(engine(training.IDS, labels=training.IDS).loss)
            engine.step()
        if stage < 3:  # DeepSpeed's accessors know only the first group's moments otherwise
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        engine.save_checkpoint(folder / str(stage), client_state={"epoch": 1})
        for name, parameter in trained.items():
            want[f"model.{name}"] = safe_get_full_fp32_param(parameter)
            for slot in ("exp_avg", "exp_avg_sq"):
                want[f"optimizer.state.{name}.{slot}"] = safe_get_full_optimizer_state(
                    parameter, slot
                )
            want[f"optimizer.state.{name}.step"] = torch.tensor(2.0)
        want.setdefault("model.lm_head.weight", want["model.model.embed_tokens.weight"])
        if rank == 0:
            torch.save(want, folder / f"{stage}.pt")
        engine.backward(engine(training.IDS, labels=training.IDS).loss)
        engine.step()
        engine.save_checkpoint(folder / f"{stage}-later")


def train_all(rank, folder):
    """One set of ranks makes all small checkpoints, since importing DeepSpeed takes seconds."""
    train(rank, folder, (1, 2, 3), False)
    train(rank, folder / "plain", (2, 3), True)
    train_otherwise(rank, folder / "others")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    ranks.run(train_all, 3, folder)
    return folder


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero-many")
    ranks.run(train, 11, folder, (2, 3), True)
    return folder


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_masters_frozen_tied_buffers_and_moments(convert, saved, out, stage):
    want = torch.load(saved / f"{stage}.pt")
    convert(saved / str(stage), "--select", "all", "--verify", "source")
    assert_same(exported(out), want)
    convert(saved / str(stage) / "global_step2", "--overwrite")
    assert_same(exported(out), under("model.", want))
    values = ckptcore.open_checkpoint(saved / str(stage)).values
    assert values["epoch"] == 1
    assert all("norm" in name for name in values["optimizer.param_groups.1.params"])
    assert len(values["optimizer.param_groups.0.params"]) == 14


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_more_than_ten_ranks(convert, many, out, stage):
    convert(many / str(stage), "--select", "all", "--verify", "source")
    assert_same(exported(out), torch.load(many / f"{stage}.pt"))


def resume_under_fsdp(rank, checkpoint, expected):
    model = training.sharded(training.llama(seed=5))
    optimizer = training.adamw(model)
    state = training.state_of(model, optimizer)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same(training.gathered(training.state_of(model, optimizer)), torch.load(expected))
    first, second = training.steps(model, optimizer, 2)
    assert second < first


@pytest.mark.parametrize("stage", [2, 3])
def test_it_starts_an_fsdp2_run_with_its_moments(convert, saved, out, stage):
    convert(saved / "plain" / str(stage), "--to", "dcp", "--ranks", 2)
    ranks.run(resume_under_fsdp, 2, out, saved / "plain" / f"{stage}.pt")


@pytest.mark.parametrize(
    ("stage", "glob"),
    [
        (1, "*rank_1_*optim*"),
        (2, "*rank_0_*optim*"),
        (3, "*rank_2_*optim*"),
        (3, "*rank_1_*model*"),
    ],
)
def test_a_rank_of_another_step(convert, saved, tmp_path, stage, glob):
    source = shutil.copytree(saved / str(stage) / "global_step2", tmp_path / "in")
    (later,) = (saved / f"{stage}-later" / "global_step3").glob(glob)
    shutil.copy(later, source)
    error = convert(source, code=3).err
    assert f"{later.name} of step 3" in error and "is of step 2" in error


@pytest.mark.parametrize(("stage", "is_renamed_inside"), [(2, False), (3, False), (2, True)])
def test_exchanged_ranks(convert, saved, tmp_path, stage, is_renamed_inside):
    """A file that was saved through a buffer does not have its own name in it."""
    source = shutil.copytree(saved / str(stage) / "global_step2", tmp_path / "in")
    first, second = sorted(source.glob("*optim*"))[:2]
    for path, data in ((first, second.read_bytes()), (second, first.read_bytes())):
        path.write_bytes(
            data.replace(b"bf16_zero_pp", b"archive_____") if is_renamed_inside else data
        )
    error = convert(source, code=3).err
    assert first.name in error and "another rank" in error


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("mp_rank_01_model_states.pt", "model-parallel"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert-parallel"),
        ("layer_01-model_00-model_states.pt", "pipeline-parallel"),
    ],
)
def test_other_parallelism_is_refused_by_name(convert, saved, tmp_path, file, words):
    source = shutil.copytree(saved / "2", tmp_path / "in")
    torch.save({}, source / "global_step2" / file)
    assert words in convert(source, code=3).err


@pytest.mark.parametrize("glob", ["*rank_2_*optim*", "*optim*"])
def test_lost_masters_are_not_replaced_by_the_bf16_copy(convert, saved, tmp_path, glob):
    source = shutil.copytree(saved / "2", tmp_path / "in")
    for path in (source / "global_step2").glob(glob):
        path.unlink()
    assert "optim_states.pt" in convert(source, code=3).err


class Quantized(torch.optim.SGD):
    """Has state as bitsandbytes saves it, whose own optimizers need a GPU."""

    def state_dict(self):
        saved = super().state_dict()
        codes = {"state1": torch.arange(9, dtype=torch.uint8), "absmax1": torch.ones(1)}
        return saved | {"state": {0: {"step": 2, "__bnb_optimizer_quant_state__": codes}}}


def train_otherwise(rank, folder):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch._dynamo.config.disable = True
    for name, stage in ("muon", 2), ("8-bit", 2), ("plain", 0):
        model = training.llama()
        config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
        config |= {"zero_optimization": {"stage": stage, "reduce_scatter": False}}
        config |= {"zero_allow_untested_optimizer": True}
        optimizer = (Quantized if stage else torch.optim.AdamW)(model.parameters(), lr=1e-2)
        if name == "muon":
            config["optimizer"] = {"type": "muon", "params": {"lr": 1e-2, "torch_adam": True}}
            optimizer = None
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(training.IDS, labels=training.IDS).loss)
        engine.step()
        engine.save_checkpoint(folder / name)
        whole = safe_get_full_fp32_param if stage else torch.clone
        want = {key: whole(parameter) for key, parameter in model.named_parameters()}
        if rank == 0:
            torch.save(want, folder / f"{name}.pt")


def test_other_optimizers_and_stage_0(convert, saved, out):
    folder = saved / "others"
    for name in ("muon", "8-bit", "plain"):
        assert "optimizer" not in convert(folder / name, "--overwrite").err
        assert_same(exported(out), torch.load(folder / f"{name}.pt"))
    for name, slot in ("muon", "momentum_buffer"), ("8-bit", "state1"):
        options = ("--to", "dcp", "--verify", "source", "--overwrite")
        assert "kept per rank" in convert(folder / name, *options).err
        assert sum(key.endswith(slot) for key in load_dcp(out)) == 3
