import argparse
import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._shard.sharded_tensor import TensorProperties
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import set_state_dict

import ckptcore
from ckptcore.job.sharding import Placement, World
from ckptcore.tensors.boxes import Box
from tests.support import ranks, training
from tests.support.tensors import assert_same, exported, load_dcp, save_dcp, save_hf, weights


def resume(rank, checkpoint, trained):
    model = training.sharded(training.llama(seed=9))
    optimizer = training.adamw(model)
    state = {**training.state_of(model, optimizer), "step": 0, "run": {"name": ""}}
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    want = training.expected(trained)
    assert_same(training.gathered(training.state_of(model, optimizer)), want["tensors"])
    assert (state["step"], state["run"]) == (2, {"name": "tiny-é"})
    # A mean over three equal gradients rounds differently from one over two.
    assert training.steps(model, optimizer, 3) == pytest.approx(want["losses"], rel=1e-5)


def test_three_ranks_resume_on_two(convert, trained, out):
    convert(trained / "checkpoint", "--to", "dcp", "--ranks", 2, "--verify", "source")
    assert sorted(path.name for path in out.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]
    before, after = (dcp.FileSystemReader(f).read_metadata() for f in (trained / "checkpoint", out))
    assert after.planner_data == before.planner_data
    ranks.run(resume, 2, out, trained)


def start_from(rank, checkpoint):
    model = training.sharded(training.llama(seed=9, tie_word_embeddings=True))
    dcp.load(model.state_dict(), checkpoint_id=checkpoint)
    assert_same(
        training.gathered(model.state_dict()), training.llama(tie_word_embeddings=True).state_dict()
    )
    first, second = training.steps(model, training.adamw(model), 2)
    assert second < first


def test_a_hugging_face_model_starts_an_fsdp2_run(convert, tmp_path, out):
    training.llama(tie_word_embeddings=True).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", "--to", "dcp", "--ranks", 2)
    ranks.run(start_from, 2, out)


@pytest.mark.parametrize("options", [{}, {"_extensions": [ZStandard()]}])
def test_values_that_we_cannot_interpret_pass_unchanged(convert, tmp_path, out, options):
    values = {"args": argparse.Namespace(lr=0.1), "rng": (1, torch.arange(3)), "seen": {1, 2}}
    convert(
        save_dcp({**weights(), **values}, tmp_path / "in", **options), "--to", "dcp", "--ranks", 2
    )
    got = load_dcp(out)
    assert (got["args"], got["seen"]) == (values["args"], values["seen"])
    assert got["rng"][1].tolist() == [0, 1, 2]


def test_values_of_other_formats_reach_dcp(convert, tmp_path, out):
    values = {"args": argparse.Namespace(lr=0.1), "big": -(2**70), "blob": b"\0\xff", "z": 1j}
    torch.save({"model": weights(), **values}, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", "--to", "dcp")
    assert {name: load_dcp(out)[name] for name in values} == values


def test_moments_follow_their_parameters_spec(convert, trained, tmp_path, out):
    spec = "workers: [a, b]\ntensors:\n  '*.o_proj.weight': {dim: 1, placements: [b/cuda:7, a]}\n"
    (tmp_path / "spec.yaml").write_text(spec)
    convert(trained / "checkpoint", "--to", "dcp", "--sharding", tmp_path / "spec.yaml")
    places = dcp.FileSystemReader(out).read_metadata().storage_data
    weight = "model.layers.0.self_attn.o_proj.weight"
    for name in (f"model.{weight}", f"optimizer.state.{weight}.exp_avg"):
        found = {tuple(i.offset): info.relative_path for i, info in places.items() if i.fqn == name}
        assert found == {(0, 0): "__1_0.distcp", (0, 16): "__0_0.distcp"}


@pytest.mark.parametrize("length", [1, 2, 5, 6, 7, 12])
def test_chunks_are_cut_as_torch_cuts(length):
    placements = [f"rank:{rank}/cpu" for rank in (2, 0, 3, 1)]
    theirs = ChunkShardingSpec(-1, list(placements)).build_metadata(
        torch.Size((3, length)), TensorProperties()
    )
    ours = ckptcore.ChunkSpec(dim=-1, placements=placements).cut(Box.whole((3, length)), World(4))
    for shard, meta in zip(ours, theirs.shards_metadata, strict=True):
        assert (shard.rank, list(shard.region.shape)) == (meta.placement.rank(), meta.shard_sizes)
        assert not shard.region.box.numel or list(shard.region.box.start) == meta.shard_offsets


def test_placements():
    texts = ["rank:0/cuda:0", "rank:1", "trainer0/cpu", "ps0"]
    want = [(0, "cuda:0"), (1, "cpu"), ("trainer0", "cpu"), ("ps0", "cpu")]
    assert [Placement.parse(text) for text in texts] == want


@pytest.mark.parametrize(
    "text", ["", "/cpu", "rank:x", "rank:-1", "rank:0/gpu", "rank:0/", "a/cpu/b", "cuda:0", "who"]
)
def test_a_bad_placement_is_refused_with_the_valid_forms(convert, tmp_path, text):
    (tmp_path / "spec.json").write_text(
        json.dumps({"tensors": {"*": {"dim": 0, "placements": [text]}}})
    )
    options = ("--to", "dcp", "--sharding", tmp_path / "spec.json")
    error = convert(save_hf(weights(), tmp_path / "in"), *options, code=2).err
    assert "rank:<n>/<device> or <worker>/<device>" in error


def draw_spec(draw, shape, even):
    """For four ranks. ColossalAI takes only `even` blocks."""
    order = [f"rank:{rank}" for rank in draw(st.permutations(range(4)))]
    dims = [dim for dim, size in enumerate(shape) if not even or (size and size % 4 == 0)]
    options = [{"replicate": order[: draw(st.integers(1, 4))]}, {"flat": order}]
    options.append(
        {
            "flat": [order[:2], order[2:]],
            "offsets": [0, draw(st.integers(0, min(shape, default=0)))],
        }
    )
    if dims:
        dim = draw(st.sampled_from(dims))
        options.append({"dim": dim, "placements": order})
        options.append({"dim": dim, "placements": [order[:2], order[2:]]})
        options.append({"dim": dim, "placements": [{"flat": order[:2]}, {"flat": order[2:]}]})
    if len(dims) > 1:
        options.append(
            {"dims": draw(st.permutations(dims))[:2], "parts": [2, 2], "placements": order}
        )
    return draw(st.sampled_from(options))


DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float64,
]
tensor_kinds = st.tuples(
    st.lists(st.sampled_from([0, 1, 3, 4, 5, 8]), max_size=3), st.sampled_from(DTYPES)
)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.data(),
    st.lists(tensor_kinds, min_size=1, max_size=4),
    st.permutations(["dcp", "colossal", "dcp", "hf"]),
)
def test_random_checkpoints_survive_random_specs_and_targets(data, kinds, targets):
    generator, state = torch.Generator().manual_seed(0), {}
    for number, (shape, dtype) in enumerate(kinds):
        octets = torch.randint(
            256, (torch.Size(shape).numel() * dtype.itemsize + 8,), generator=generator
        )
        state[f"t{number}.weight"] = (
            octets.to(torch.uint8)[8:].clone().view(dtype).reshape(shape)
            if 0 not in shape
            else torch.empty(shape, dtype=dtype)
        )
    with tempfile.TemporaryDirectory() as scratch:
        source = save_hf(state, Path(scratch) / "start")
        for step, target in enumerate([*targets, "hf"]):
            job = {
                "source": source,
                "dest": Path(scratch) / str(step),
                "to": target,
                "select": "model",
                "check_finite": False,  # random bytes include NaNs
            }
            if target != "hf":
                specs = {
                    n: draw_spec(data.draw, t.shape, target == "colossal") for n, t in state.items()
                }
                job["sharding"] = Path(scratch) / f"{step}.json"
                job["sharding"].write_text(json.dumps({"ranks": 4, "tensors": specs}))
            ckptcore.convert(job)
            source = job["dest"]
            if target == "dcp":
                assert_same(load_dcp(source), state)
        assert_same(exported(source), state)


def test_a_tied_head_is_added_and_can_be_renamed(convert, tmp_path, out):
    (model := training.llama(tie_word_embeddings=True)).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", "--to", "dcp", "--rename", "lm_head=output")
    want = {name.replace("lm_head", "output"): t for name, t in model.state_dict().items()}
    assert_same(load_dcp(out), want)


def test_stored_names_get_no_tied_head(convert, tmp_path, out):
    tensors = {"model.decoder.embed_tokens.weight": torch.ones(4, 2)}
    config = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    source = save_hf(tensors, tmp_path / "in", config | {"tie_word_embeddings": True})
    convert(source, "--to", "dcp", "--names", "stored")
    assert_same(load_dcp(out), tensors)
