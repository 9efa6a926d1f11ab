"""ColossalAI's layout, read from and written back to the files of its own writer."""

import json
import pickle
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file

import ckptcore
from tests.support.tensors import FIXTURES, assert_same, exported, under

NAMES = ["colossal-global", "colossal-tp2-dp2", "colossal-tp2-zero2", "colossal-tp4-2d-sharded"]


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_theirs = (module, name) == ("colossalai.utils.checkpoint_io.meta", "ParamDistMeta")
        return types.SimpleNamespace if is_theirs else super().find_class(module, name)


def load(path):
    module = types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
    return torch.load(path, pickle_module=module, weights_only=False)


def rank_of(folder, rank):
    """One rank's metadata, and its tensors by kind and name."""
    meta = load(folder / load(folder / "global_meta.bin")["meta"][rank])
    tensors = {name: t for file in meta["model"] for name, t in load(folder / file).items()}
    for file in meta["optimizer"]:
        for index, slots in load(folder / file)["state"].items():
            tensors |= {f"{index}.{slot}": tensor for slot, tensor in slots.items()}
    return meta, tensors


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("order", [None, [2, 0, 3, 1]])
def test_blocks_are_placed_by_their_recorded_rank(convert, tmp_path, out, name, order):
    source = shutil.copytree(FIXTURES / name / "checkpoint", tmp_path / "in")
    if order and name != "colossal-global":
        torch.save({"meta": [f"meta-rank{rank}.bin" for rank in order]}, source / "global_meta.bin")
    want = load_file(FIXTURES / name / "expected.safetensors")
    convert(source, "--select", "all", "--verify", "source")
    assert_same(exported(out), want)
    convert(source, "--overwrite")
    assert_same(exported(out), under("model.", want))


def test_one_ranks_pieces_can_be_walked():
    source = FIXTURES / "colossal-tp2-zero2" / "checkpoint"
    checkpoint = ckptcore.open_checkpoint(source)
    assert (checkpoint.format, checkpoint.ranks, checkpoint.values["epoch"]) == ("colossal", 4, 2)
    assert checkpoint.values["optimizer.param_groups.1.betas"] == (0.9, 0.999)
    for rank in range(4):
        parts = list(checkpoint.parts(rank, "model."))
        assert {part.file for part in parts} == {str(source / f"model-rank{rank}-shard0.bin")}
        want = {f"model.{n}": t for n, t in load(parts[0].file).items() if t.numel()}
        assert_same({part.name: part.read() for part in parts}, want)


def test_a_file_name_cannot_leave_the_folder(convert, tmp_path):
    source = shutil.copytree(FIXTURES / NAMES[0] / "checkpoint", tmp_path / "in")
    torch.save({"meta": ["../in/meta.bin"]}, source / "global_meta.bin")
    assert "outside" in convert(source, code=3).err


def spec_of(folder):
    """The sharding spec that says what the ranks of a fixture hold."""
    ranks, tensors = [rank_of(folder, rank) for rank in range(4)], {}
    for name, first in ranks[0][0]["dist_meta"].items():
        split = sorted(zip(first.tp_shard_dims or (), first.tp_num_parts or (), strict=True))
        blocks = {}
        for rank, (meta, held) in enumerate(ranks):
            own = meta["dist_meta"][name]
            block = blocks.setdefault(own.tp_rank if split else 0, {})
            block.setdefault(own.dp_rank, (held[name].numel(), []))[1].append(f"rank:{rank}")
        cells = []
        for _, block in sorted(blocks.items()):
            sizes, holders = zip(*(block[dp] for dp in sorted(block)), strict=True)
            flat = {"flat": holders, "offsets": [sum(sizes[:i]) for i in range(len(sizes))]}
            copies = {"replicate": [placement for group in holders for placement in group]}
            cells.append(copies if first.zero_numel is None else flat)
        grid = {"dims": [d for d, _ in split], "parts": [n for _, n in split], "placements": cells}
        tensors[name] = grid if split else cells[0]
    return {"tensors": tensors}


@pytest.mark.parametrize("name", NAMES[1:])
def test_merging_and_redistributing_gives_the_writers_own_pieces(convert, tmp_path, out, name):
    source, merged = FIXTURES / name / "checkpoint", tmp_path / "merged"
    facts = json.loads((FIXTURES / name / "about.json").read_text())["expected_values"]
    convert(source, "--to", "colossal", "--verify", "source", dest=merged)
    assert load(merged / "meta.bin")["dist_meta"] is None
    want = under("model.", load_file(FIXTURES / name / "expected.safetensors"))
    assert_same(load(merged / "model-shard0.bin"), want)

    (tmp_path / "spec.json").write_text(json.dumps(spec_of(source)))
    convert(merged, "--to", "colossal", "--sharding", tmp_path / "spec.json", "--verify", "source")
    for rank in range(4):
        (got_meta, got), (want_meta, want) = rank_of(out, rank), rank_of(source, rank)
        assert_same(got, want)
        assert got_meta["param_to_os"] == facts["param_to_os"]
        assert got_meta["paired_os"] == want_meta["paired_os"]
        for param, theirs in want_meta["dist_meta"].items():
            ours = got_meta["dist_meta"][param]
            assert ours.zero_numel == theirs.zero_numel
            if theirs.tp_shard_dims:
                assert (ours.tp_rank, ours.dp_rank) == (theirs.tp_rank, theirs.dp_rank)
    assert load(out / "other.bin") == facts["others"]
    groups = [load(folder / "optim-rank0-shard0.bin")["param_groups"] for folder in (out, source)]
    assert groups[0] == groups[1]


def test_a_file_in_another_ranks_place(convert, tmp_path):
    source = shutil.copytree(FIXTURES / "colossal-tp2-zero2" / "checkpoint", tmp_path / "in")
    shutil.copyfile(source / "model-rank0-shard0.bin", source / "model-rank2-shard0.bin")
    assert "was saved as model-rank0-shard0.bin" in convert(source, code=3).err


def test_a_rank_of_another_step(convert, tmp_path):
    source = shutil.copytree(FIXTURES / "colossal-tp2-zero2" / "checkpoint", tmp_path / "in")
    saved = load(path := source / "optim-rank1-shard0.bin")
    for slots in saved["state"].values():
        slots["step"] = torch.tensor(500.0)
    torch.save(saved, path)
    assert "optim-rank1-shard0.bin of step 500" in convert(source, code=3).err
