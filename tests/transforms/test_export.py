"""One model gives one export, whichever format it comes from."""

import fnmatch
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptcore
from tests.support import models, ranks
from tests.support.tensors import assert_same, exported, save_dcp

GLOBS = ["*.layers.0.*", "*.layers.1.*", "*.down_proj.weight", "*norm*", "*.self_attn.*", "*embed*"]
RENAMES = [(r"^model\.", "flora."), (r"layers\.(\d)", r"h.\1"), ("_proj", ".lora"), ("$", ".x")]
DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
MODELS = {
    "llama": {"tie_word_embeddings": True, "vocab_size": 38},
    "qwen3_moe": {"norm_topk_prob": True},
}


def save_sharded(rank, folder, state):
    mesh = init_device_mesh("cpu", (2,))
    sharded = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in state.items()}
    torch.save(sharded, folder / "dtensor" / f"model_world_size_2_rank_{rank}.pt")
    dcp.save({"model": sharded}, checkpoint_id=folder / "fsdp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hf-ranks"), save_distributed=True)
    dcp.save(sharded, storage_writer=writer)


@pytest.fixture(scope="module", params=MODELS)
def sources(request, tmp_path_factory):
    """What `save_pretrained` writes, and the same model in every source format."""
    folder = tmp_path_factory.mktemp(request.param)
    model = models.tiny(request.param, **MODELS[request.param])
    published, state = models.saved(folder / "hf", model), model.state_dict()
    models.step(folder / "torch", model)
    save_dcp({"app": {"model": {f"_orig_mod.{n}": t for n, t in state.items()}}}, folder / "dcp")
    (folder / "dtensor").mkdir()
    ranks.run(save_sharded, 2, folder, state)
    # The writers of these formats are not installed, and tests/formats holds ours against theirs.
    written = {
        "colossal": {"to": "colossal", "ranks": 3},
        "megatron": {"to": "megatron"},
        "torchtitan": {"to": "dcp", "names": "torchtitan", "ranks": 2},
    } | ({"meta": {"to": "meta", "ranks": 2}} if request.param == "llama" else {})
    for name, options in written.items():
        ckptcore.convert({"source": folder / "hf", "dest": folder / name, **options})
    return published, sorted(folder.iterdir())


@settings(max_examples=12)
@given(
    include=st.lists(st.sampled_from(GLOBS), max_size=2, unique=True),
    exclude=st.lists(st.sampled_from(GLOBS), max_size=2, unique=True),
    renames=st.lists(st.sampled_from(RENAMES), max_size=2, unique=True),
    dtype=st.sampled_from(list(DTYPES)),
)
def test_every_source_gives_the_same_bytes(
    sources, tmp_path_factory, include, exclude, renames, dtype
):
    published, folders = sources

    def matches(name, globs):
        return any(fnmatch.fnmatchcase(name, glob) for glob in globs)

    want = {
        name: tensor.to(DTYPES[dtype])
        for name, tensor in published.items()
        if matches(name, include or ["*"]) and not matches(name, exclude)
    }
    applied = []
    for pattern, new in renames:
        if any(re.search(pattern, name) for name in want):
            want = {re.sub(pattern, new, name): tensor for name, tensor in want.items()}
            applied.append(f"{pattern}={new}")
    if not want:
        return
    options = {"include": include, "exclude": exclude, "rename": applied, "dtype": dtype}
    files = set()
    for source in folders:
        dest = tmp_path_factory.mktemp("out") / "model"
        ckptcore.convert(
            {"source": source, "dest": dest, "assets": source.with_name("hf"), **options}
        )
        files.add((dest / "model.safetensors").read_bytes())
    (data,) = files
    assert_same(load(data), want)


def test_a_rename_does_not_turn_a_merge_off(convert, tmp_path, out):
    base = models.tiny("llama")
    tuned = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    source = models.step(tmp_path / "in", base, tuned.state_dict())
    tuned.peft_config["default"].save_pretrained(source)
    convert(source, "--rename", r"^model\.=flora.")
    merged = tuned.merge_and_unload().state_dict()
    torch.testing.assert_close(
        exported(out), {re.sub(r"^model\.", "flora.", n): t for n, t in merged.items()}
    )
