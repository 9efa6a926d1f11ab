"""Files that real tools write, and that a reader of the common case would refuse."""

import os
import tracemalloc

import pytest
import torch
from omegaconf import OmegaConf

import ckptcore
from tests.support import ranks, training
from tests.support.tensors import assert_same, exported, load_dcp, save_hf, weights


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize("is_zip", [False, True])
def test_every_protocol_in_both_containers(convert, tmp_path, out, protocol, is_zip):
    tensors = weights() | {"half": torch.ones(3).half(), "none": torch.ones(0, 2).long()}
    tensors |= {"view": tensors["layer1.weight"].T[1:], "own": torch.nn.Parameter(torch.rand(2))}
    saved, path = {"state_dict": tensors, "flags": [True, False, 2**40, -1]}, tmp_path / "a.ckpt"
    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert convert(path, "--verify", "source", "--json").json["source"] == str(path)
    assert_same(exported(out), tensors)
    assert repr(ckptcore.open_checkpoint(path).values["flags"]) == repr(saved["flags"])


def test_a_file_before_zip_is_not_held_run_or_taken_when_short(convert, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"w": torch.ones(2**23), "log": "x" * 10**6, "trap": Trap()}
    torch.save(state, path := tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    ckptcore.open_checkpoint(path)
    tracemalloc.start()
    assert ckptcore.open_checkpoint(path).tensors["w"].shape == (2**23,)
    assert tracemalloc.get_traced_memory()[1] < 2**24 and not (tmp_path / "ran").exists()
    tracemalloc.stop()
    for size in (path.stat().st_size - 1, 500):
        os.truncate(path, size)
        assert "cut short" in convert(path, code=3).err


def test_torchtunes_files(convert, tmp_path, out):
    (run := tmp_path / "run").mkdir()
    for epoch in (0, 1):
        for number, (name, tensor) in enumerate(weights(seed=epoch).items(), 1):
            torch.save({name: tensor}, run / f"hf_model_{number:04}_{epoch}.pt")
    torch.save({}, run / "recipe_state.pt")
    assert "hf_model_0001_0.pt, hf_model_0001_1.pt." in convert(run, code=2).err
    convert(run / "hf_model_0002_1.pt", "--verify", "source")
    assert_same(exported(out), weights(seed=1))
    (run / "hf_model_0002_0.pt").unlink()
    assert "0002_0.pt is missing" in convert(run / "hf_model_0001_0.pt", code=3).err


def test_an_omegaconf_config_is_passed_on_alive(convert, tmp_path, out):
    config = OmegaConf.create({"lr": 0.1, "optim": {"lr": "${lr}", "home": "${oc.select:no,3}"}})
    torch.save({"model": weights(), "cfg": config}, tmp_path / "last.pt")
    convert(tmp_path / "last.pt", "--to", "dcp")
    again = load_dcp(out)["cfg"]
    again.lr = 0.5
    assert (again.optim.lr, again.optim.home) == (0.5, 3)


def test_a_hub_caches_file_through_dots(convert, tmp_path, out):
    blob = (save_hf(weights(), tmp_path / "blobs") / "model.safetensors").rename(tmp_path / "3fa9")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.safetensors").symlink_to(blob)
    convert(f"{tmp_path}/blobs/../snapshot/model.safetensors")
    assert_same(exported(out), weights())


def test_what_is_intact_is_not_called_damaged(convert, tmp_path):
    deep = weights()
    for _ in range(70):
        deep = {"a": deep}
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    for value in (deep, torch.ones([1] * 17), torch.ones(2).cfloat().conj(), quantized):
        torch.save({"w": value}, tmp_path / "a.pt")
        message = convert(tmp_path / "a.pt", code=3).err
        assert "not supported" in message and "damaged" not in message


def save_float8(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = training.sharded(convert_to_float8_training(training.llama(), config=config))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


@pytest.mark.slow
def test_torchaos_float8_training(convert, tmp_path, out):
    ranks.run(save_float8, 2, tmp_path / "in")
    assert b"Float8CastTensor" in (tmp_path / "in" / "__1_0.distcp").read_bytes()
    convert(tmp_path / "in", "--verify", "source")
    assert_same(exported(out), training.llama().state_dict())


def save_sharded_tensors(rank, folder):
    from torch.distributed._shard import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    spec = ChunkShardingSpec(0, [f"rank:{each}/cpu" for each in range(3)])
    state = {name: _shard_tensor(tensor, spec) for name, tensor in weights(shape=(7, 4)).items()}
    moments = {"state": {0: {"step": torch.tensor(2.0), "exp_avg": torch.full((5,), 1.0 * rank)}}}
    torch.save(state, folder / f"model_world_size_3_rank_{rank}.pt")
    torch.save(moments, folder / f"optim_world_size_3_rank_{rank}.pt")


def test_rank_files_of_sharded_tensors_and_padded_moments(convert, tmp_path, out):
    (source := tmp_path / "in").mkdir()
    ranks.run(save_sharded_tensors, 3, source)
    convert(source, "--select", "all", "--verify", "source")
    want = {f"model.{name}": tensor for name, tensor in weights(shape=(7, 4)).items()}
    want |= {f"optimizer.state.0.exp_avg.rank_{r}": torch.full((5,), 1.0 * r) for r in range(3)}
    assert_same(exported(out), want | {"optimizer.state.0.step": torch.tensor(2.0)})
