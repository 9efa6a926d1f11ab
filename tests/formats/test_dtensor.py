import shutil

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import ckptcore
from tests.support import ranks, training
from tests.support.tensors import assert_same, exported

SIZES = {"intermediate_size": 22}  # 11 rows per TP rank, which FSDP cuts unevenly
EVEN = torch.arange(16.0 * 6).reshape(16, 6)
WHOLE = dict(training.llama(**SIZES).state_dict()) | {
    "strided": EVEN,
    "twice": EVEN[:5],
    "turned": EVEN,
    "few": EVEN[:1],
    "buffer": torch.arange(3),
    "scalar": torch.tensor(1.5),
}


def distributed(whole):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = training.llama(**SIZES, seed=int(whole is None))
    for layer in model.model.layers:
        parallelize_module(
            layer.mlp, mesh["tp"], {"up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        )
    state = dict(training.sharded(model, mesh["dp"]).state_dict())
    layouts = {
        "strided": (mesh, [Replicate(), _StridedShard(0, split_factor=4)]),
        "twice": (mesh, [Shard(0), Shard(0)]),
        "turned": (DeviceMesh("cpu", [[3, 1], [2, 0]]), [Shard(1), Shard(0)]),
        "few": (init_device_mesh("cpu", (4,)), [Shard(0)]),
        "scalar": (mesh, [Replicate(), Replicate()]),
    }
    values = whole or {name: torch.zeros_like(tensor) for name, tensor in WHOLE.items()}
    for name, (on, placements) in layouts.items():
        state[name] = distribute_tensor(values[name].clone(), on, placements, src_data_rank=None)
    return state | {"buffer": values["buffer"]}, mesh


def write(rank, folder):
    state, mesh = distributed(WHOLE)
    torch.save(state, folder / "good" / f"model_world_size_4_rank_{rank}.pt")
    partial = {"w": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])}
    torch.save(partial, folder / "partial" / f"model_world_size_4_rank_{rank}.pt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dtensor")
    for name in ("good", "partial"):
        (folder / name).mkdir()
    ranks.run(write, 4, folder)
    return folder


def test_any_mesh(convert, saved, out):
    convert(saved / "good", "--verify", "source")
    assert_same(exported(out), WHOLE)


def load_live(rank, source):
    state, _ = distributed(None)
    ckptcore.load_into(state, source)
    want, _ = distributed(WHOLE)
    local = [{n: getattr(t, "_local_tensor", t) for n, t in each.items()} for each in (state, want)]
    assert_same(*local)


def test_load_into_dtensors_on_any_mesh(saved):
    ranks.run(load_live, 4, saved / "good")


def test_world_size_one_and_its_config(convert, tmp_path, out):
    model = training.llama()
    model.config.save_pretrained(tmp_path / "in" / "huggingface")
    torch.save(model.state_dict(), tmp_path / "in" / "model_world_size_1_rank_0.pt")
    convert(tmp_path / "in", "--verify", "model")
    assert_same(exported(out), model.state_dict())


def test_missing_ranks_are_listed(convert, saved, tmp_path):
    source = shutil.copytree(
        saved / "good", tmp_path / "in", ignore=shutil.ignore_patterns("*_[13].pt")
    )
    assert "missing rank 1, 3 of 4" in convert(source, code=3).err


def test_partial_sums_are_refused(convert, saved):
    assert "Partial" in convert(saved / "partial", code=3).err


@pytest.mark.parametrize("kind", ["optim", "extra_state"])
def test_ranks_of_different_steps(convert, saved, tmp_path, out, kind):
    source = shutil.copytree(saved / "good", tmp_path / "in")
    for steps, code in (([5, 5, 6, 5], 3), ([5, 5, 5, 5], 0)):
        for rank, step in enumerate(steps):
            state = {"state": {0: {"step": torch.tensor(float(step))}}}
            state = state if kind == "optim" else {"lr_scheduler": {"last_epoch": step}}
            torch.save(state, source / f"{kind}_world_size_4_rank_{rank}.pt")
        assert ("rank_2.pt of step 6" in convert(source, code=code).err) == bool(code)
    assert_same(exported(out), WHOLE)


def test_exchanged_files_say_where_they_belong(convert, saved, tmp_path, out):
    (source := tmp_path / "in").mkdir()
    for rank, other in enumerate((1, 0, 3, 2)):
        name = "model_world_size_4_rank_{}.pt"
        shutil.copy(saved / "good" / name.format(rank), source / name.format(other))
    convert(source)
    assert_same(exported(out), WHOLE)
