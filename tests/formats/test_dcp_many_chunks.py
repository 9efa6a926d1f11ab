"""Tensors of many chunks, which are planned, read and written as tables."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptcore
from ckptcore import Job
from ckptcore.containers.chunks import Chunks
from ckptcore.containers.dcp_item import Archived
from ckptcore.formats.detection import open_source
from ckptcore.stages import reload
from ckptcore.stages.plan import lay_out_export
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.reader import Reader
from ckptcore.workspace.plan_codec import load_node
from tests.support.tensors import assert_same, exported, flip_bit, load_dcp, raw, save_hf, weights
from tests.support.wide_dcp import save_tiles, tiles
from tests.tensors.test_nodes import box_in

STATE = {
    "rows": (weights(1, 1, (1501, 900))["layer0.weight"], (24, 1)),
    "grid": (weights(2, 1, (701, 1203), torch.bfloat16)["layer0.weight"], (6, 4)),
    "columns": (weights(3, 1, (1300, 1000))["layer0.weight"], (1, 20)),
    "experts": (weights(4, 1, (6, 30, 14), torch.float16)["layer0.weight"], (3, 4, 2)),
    "five": (weights(5, 1, (16, 2, 3, 2, 2))["layer0.weight"], (16, 1, 1, 1, 1)),
    "vector": (torch.arange(37), (19,)),
}
WHOLE = {name: tensor for name, (tensor, _) in STATE.items()}
SMALL_SLABS = ("--memory", "6MiB", "--workers", "2")


def save(folder, change=lambda rank, tile: tile):
    def pieces(name):
        return ((at, change(rank, tile)) for rank, (at, tile) in enumerate(tiles(*STATE[name])))

    return save_tiles(((name, pieces(name)) for name in STATE), folder)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "step")


def test_the_test_writer_writes_what_torch_loads(source):
    assert_same(load_dcp(source), WHOLE)


@pytest.mark.parametrize("options", [(), SMALL_SLABS, ("--verify", "source")])
def test_an_export_equals_the_whole_tensors(convert, source, out, options):
    convert(source, *options)
    assert_same(exported(out), WHOLE)


def test_few_archives_are_parsed(convert, tmp_path, monkeypatch):
    state = ((f"w{n}", tiles(torch.rand(128, 4), (64, 1))) for n in range(10))
    source, opened, real = save_tiles(state, tmp_path / "step"), [], Archived._open
    monkeypatch.setattr(Archived, "_open", lambda *a, **k: opened.append(1) or real(*a, **k))
    convert(source, "--to", "dcp", "--ranks", 32)
    assert len(opened) < 5


@pytest.mark.parametrize("ranks", [3, 40])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("options", [SMALL_SLABS, ("--dtype", "fp32")])
def test_torch_loads_what_is_resharded(cli, convert, source, tmp_path, out, ranks, dim, options):
    (spec := tmp_path / "spec.json").write_text(json.dumps({"tensors": {"*": {"dim": dim}}}))
    convert(source, "--to", "dcp", "--ranks", ranks, "--sharding", spec, *options)
    is_cast = "fp32" in options
    want = {n: t.float() if is_cast and t.is_floating_point() else t for n, t in WHOLE.items()}
    assert_same(load_dcp(out), want)
    cli("verify", out)
    convert(out, dest=tmp_path / "back")
    assert_same(exported(tmp_path / "back"), want)


@pytest.mark.parametrize("saver", ["safetensors", "torch.save"])
def test_whole_tensors_are_cut_for_many_ranks(convert, tmp_path, out, saver):
    source = save_hf(WHOLE, tmp_path / "hf") if saver == "safetensors" else tmp_path / "a.pt"
    if saver == "torch.save":
        torch.save(WHOLE, source)
    convert(source, "--to", "dcp", "--ranks", 33)
    assert_same(load_dcp(out), WHOLE)


@pytest.mark.parametrize("at_once", [1, 8192])
def test_chunks_that_load_into_each_others_places_fail_verification(
    cli, convert, source, out, at_once, monkeypatch
):
    monkeypatch.setattr(reload, "_CHUNKS_AT_ONCE", at_once)
    convert(source, "--to", "dcp", "--ranks", 12)
    found = json.loads((out / "ckptflow.json").read_text())
    first, second = (
        next(
            row for row in found["files"][f"__{rank}_0.distcp"]["tensors"] if row["name"] == "rows"
        )
        for rank in (2, 3)
    )
    first["start"], second["start"] = second["start"], first["start"]
    (out / "ckptflow.json").write_text(json.dumps(found))
    assert "Tensor rows loads from the wrong bytes" in cli("verify", out, code=4).err
    first["start"].append(0)
    (out / "ckptflow.json").write_text(json.dumps(found))
    assert "does not have the dims of its shape" in cli("verify", out, code=4).err


@pytest.mark.parametrize("odd", [{0}, {7}, set(range(24))])
def test_chunks_that_were_saved_transposed(convert, tmp_path, out, odd):
    """Such an archive has the same length as the others, and differs only in its strides."""

    def transposed(rank, tile):
        return tile.mT.contiguous().mT if rank in odd and tile.dim() > 1 else tile

    convert(source := save(tmp_path / "step", transposed))
    assert_same(exported(out), WHOLE)
    convert(source, "--to", "dcp", "--ranks", 30, dest=tmp_path / "dcp")
    assert_same(load_dcp(tmp_path / "dcp"), WHOLE)


@pytest.mark.parametrize("name", ["rows", "grid", "columns"])
@pytest.mark.parametrize(
    "options", [(), SMALL_SLABS, ("--dtype", "fp16"), ("--to", "dcp", "--ranks", 50)]
)
def test_a_flipped_bit_is_found_and_its_tensor_named(convert, source, out, name, options):
    tile = list(tiles(*STATE[name]))[9][1]
    flip_bit(source / "__9_0.distcp", tile[-1, -16:])
    error = convert(source, *options, code=3).err
    assert f"Tensor {name}" in error and "__9_0.distcp is corrupt" in error and not out.exists()


def test_a_chunk_of_another_dtype_is_not_taken_for_its_neighbours(convert, tmp_path):
    def as_integers(rank, tile):
        return tile.view(torch.int16) if rank == 5 and tile.dtype is torch.float16 else tile

    error = convert(save(tmp_path / "step", as_integers), code=3).err
    assert "Tensor experts" in error and "does not hold float16" in error


def test_a_missing_and_a_short_file_are_named(convert, source):
    data = (file := source / "__20_0.distcp").read_bytes()
    file.write_bytes(data[:-1])
    assert "__20_0.distcp is cut short" in convert(source, code=3).err
    file.unlink()
    assert "__20_0.distcp is missing" in convert(source, code=3).err


def test_nan_in_a_small_chunk_is_refused(convert, tmp_path):
    source = save(tmp_path / "step", lambda rank, t: t / 0 if rank == 22 and t.dim() == 3 else t)
    assert "NaN or Inf: experts." in convert(source, "--to", "dcp", "--ranks", 9, code=4).err


@given(st.data(), st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]))
def test_any_box_of_any_crop_into_any_array(data, dtype):
    shape = data.draw(st.lists(st.integers(8, 14), min_size=1, max_size=4))
    parts = [data.draw(st.integers(1, 3)) for _ in shape]
    fine = data.draw(st.integers(0, len(shape) - 1))
    parts[fine] = shape[fine]
    whole = torch.randint(100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    with tempfile.TemporaryDirectory() as folder:
        save_tiles([("w", tiles(whole, parts))], Path(folder))
        node = open_source(folder, Inputs()).tensors["w"]
        assert isinstance(node, Chunks)
        for _ in range(2):
            crop = box_in(data.draw, node.shape)
            node, whole = node.crop(crop), whole[crop.slices]
            node, box = (
                load_node(json.loads(json.dumps(node.encode()))),
                box_in(data.draw, crop.shape),
            )
            got = np.empty(box.shape, node.dtype.carrier, data.draw(st.sampled_from("CF")))
            node.read(box, got, Reader())
            assert got.tobytes() == raw(whole[box.slices])


def test_an_empty_tensor_is_cut_for_many_ranks(convert, tmp_path, out):
    torch.save(state := {"a": torch.zeros(0, 16, 2, 2), "b": torch.ones(3, 16)}, tmp_path / "a.pt")
    (spec := tmp_path / "spec.json").write_text(json.dumps({"tensors": {"*": {"dim": 1}}}))
    convert(tmp_path / "a.pt", "--to", "dcp", "--ranks", 8, "--sharding", spec)
    assert_same(load_dcp(out), state)


def test_cutting_rows_into_columns_keeps_no_copy_for_each_crossing_in_the_plan(tmp_path, out):
    source = save_tiles([("w", tiles(whole := torch.rand(64, 64), (64, 1)))], tmp_path / "step")
    (spec := tmp_path / "spec.json").write_text(json.dumps({"tensors": {"*": {"dim": 1}}}))
    job = Job(source=source, dest=out, to="dcp", ranks=64, sharding=spec)
    runs = [file.sections[0] for file in lay_out_export(job).files[:64]]
    assert not any(len(run.copies.rows) for run in runs)
    ckptcore.convert(job)
    assert_same(load_dcp(out), {"w": whole})
