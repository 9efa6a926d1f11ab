"""AutoTP's checkpoints, and universal ones, against the live engine that saved them."""

import shutil
from argparse import Namespace
from typing import NamedTuple

import pytest
import torch
import transformers

import ckptcore
from tests.support import ranks, training
from tests.support.tensors import assert_same, exported, under

FROZEN = "model.layers.0.mlp.up_proj.weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
INFO = "universal_checkpoint_info"
SIZES = {
    "vocab_size": 37,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FUSED_PHI3 = [
    {"patterns": [r".*qkv_proj\.weight$"], "partition_type": "column", "partition_dim": 0}
    | {"shape": [[24, 12, 12], -1]},
    {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "partition_dim": 0}
    | {"shape": [2, -1]},
    {"patterns": [r".*(o|down)_proj\.weight$"], "partition_type": "row"},
]
FUSED_NEOX = [
    {"patterns": [r".*query_key_value\.weight$"], "partition_type": "column", "partition_dim": 0}
    | {"shape": [-1, 12, 24]},
    {"patterns": [r".*attention\.dense\.weight$"], "partition_type": "row"},
]


class Run(NamedTuple):
    model_type: str
    stage: int
    tp: int = 2
    config: dict = {}  # noqa: RUF012
    parallel: dict = {}  # noqa: RUF012
    has_frozen: bool = False


EIGHT_HEADS = {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
FUSED = {"partition_config": {"use_default_specs": False, "layer_specs": FUSED_PHI3}}
BY_HEAD = {"partition_config": {"use_default_specs": False, "layer_specs": FUSED_NEOX}}
# Three heads for keys and values, and 37 tokens, are uneven on two ranks.
RUNS = {
    "stage-1": Run("qwen2", 1, has_frozen=True),
    "stage-2-tied": Run("llama", 2, config=TIED, has_frozen=True),
    "stage-3-tied": Run("qwen3", 3, config=TIED | {"head_dim": 4}, has_frozen=True),
    "fused": Run("phi3", 2, parallel=FUSED),
    "stage-0": Run("llama", 0, config=TIED),
    "no-tp-stage-1": Run("llama", 1, tp=0, config=TIED, has_frozen=True),
    "no-tp-stage-3": Run("llama", 3, tp=0, config=TIED, has_frozen=True),
}
WIDE_RUNS = {
    **{name: RUNS[name] for name in ("stage-1", "stage-2-tied", "stage-3-tied", "fused")},
    "idle-rank": Run("llama", 2, tp=4),
    "four-way-stage-3": Run("llama", 3, tp=4, config=EIGHT_HEADS),
    "rows-as-heads": Run("gpt_neox", 1, config={"num_key_value_heads": 6}, parallel=BY_HEAD),
    "whole-head": Run("llama", 1, config=TIED, parallel={"vocab_parallel_lm_head": False}),
    "cut-embedding": Run("llama", 2, parallel={"vocab_parallel_embedding": True}),
    "no-plan": Run("opt", 2, config={"ffn_dim": 20, "word_embed_proj_dim": 24} | UNTIED),
}


def start_engine(run):
    import deepspeed
    from deepspeed.utils import groups

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    groups._TENSOR_MODEL_PARALLEL_GROUP = groups._DATA_PARALLEL_GROUP = None  # of the last run
    groups._MODEL_PARALLEL_GROUP = groups.mpu = None
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(run.model_type, **SIZES | run.config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.register_buffer("seen", torch.tensor([3, 4]))
    if run.has_frozen:
        model.get_parameter(FROZEN).requires_grad_(False)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": run.stage, "reduce_bucket_size": 4096},
        "tensor_parallel": {"autotp_size": run.tp, **run.parallel},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
    }
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = deepspeed.initialize(model=model, config=settings)[0]
    if run.parallel == FUSED:  # Phi-3 cuts q, k and v apart by the head counts, which are now less
        attention = model.model.layers[0].self_attn
        config.num_attention_heads = attention.o_proj.weight.shape[1] // attention.head_dim
        attention.num_key_value_heads = config.num_attention_heads // 2
    return engine, start


def gather(parameter, shard):
    """Join `shard` with the code that DeepSpeed's layer has for it, which does not use the map."""
    if not hasattr(parameter, "gather_params"):
        return shard.detach().clone()
    whole = torch.nn.Parameter(shard.detach().clone())
    layer = parameter.gather_params.__self__
    own = layer.bias
    layer.bias = whole if parameter is own else own  # that is how a fused layer tells its bias
    layer.gather_params([whole])
    layer.bias = own
    return whole.detach()


def live_state(engine, start, run):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    want = {"model.seen": start["seen"]}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            want[f"model.{name}"] = start[name].bfloat16()
        elif not run.stage:
            want[f"model.{name}"] = gather(parameter, parameter)
        else:
            want[f"model.{name}"] = gather(parameter, master(parameter, safe_get_full_fp32_param))
            for slot in MOMENTS:
                moment = master(parameter, safe_get_full_optimizer_state, slot)
                want[f"optimizer.state.{name}.{slot}"] = gather(parameter, moment)
            want[f"optimizer.state.{name}.step"] = torch.tensor(2.0)
    if run.config.get("tie_word_embeddings"):
        want["model.lm_head.weight"] = want["model.model.embed_tokens.weight"]
    return want


def master(parameter, getter, *slot):
    shape = getattr(parameter, "ds_shape", parameter.shape)
    return getter(parameter, *slot) if shape.numel() else torch.empty(shape)


def step(engine):
    engine.backward(engine(training.IDS, labels=training.IDS).loss)
    engine.step()


def make_universal(source, dest):
    from deepspeed.checkpoint import ds_to_universal

    options = Namespace(
        input_folder=str(source / "global_step2"),
        output_folder=str(dest / "global_step2"),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=False,  # the patterns of frozen weights match nothing
        inject_missing_state=False,
    )
    ds_to_universal.main(options)


def train(rank, folder, runs):
    for name, run in runs.items():
        engine, start = start_engine(run)
        step(engine)
        engine.save_checkpoint(folder / f"{name}-earlier")
        step(engine)
        engine.save_checkpoint(folder / name)
        want = live_state(engine, start, run)
        if rank == 0:
            torch.save(want, folder / f"{name}.pt")
            if run.stage and name != "idle-rank":  # ds_to_universal fails on an empty shard
                make_universal(folder / name, folder / f"{name}-universal")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autotp")
    ranks.run(train, 2, folder, RUNS)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autotp-wide")
    ranks.run(train, 4, folder, WIDE_RUNS)
    return folder


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name / "global_step2", tmp_path / "in")


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if run.stage])
def test_weights_and_moments_are_joined(convert, saved, out, name):
    convert(saved / name, "--select", "all", "--verify", "source")
    assert_same(exported(out), torch.load(saved / f"{name}.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE_RUNS)
def test_four_ranks(convert, wide, out, name):
    convert(wide / name, "--select", "all", "--verify", "source")
    assert_same(exported(out), torch.load(wide / f"{name}.pt"))


def test_stage_0_keeps_its_optimizer_per_rank(convert, saved, out):
    assert "optimizer" not in convert(saved / "stage-0", "--verify", "source").err
    assert_same(exported(out), under("model.", torch.load(saved / "stage-0.pt")))
    options = ("--select", "all", "--verify", "source", "--overwrite")
    assert "kept per rank" in convert(saved / "stage-0", *options).err
    assert under("optimizer.tp_rank_1.", exported(out))


@pytest.mark.parametrize("name", ["stage-0", "stage-1", "stage-3-tied"])
def test_each_lost_file_and_each_lost_rank_is_refused(convert, copy_of, tmp_path, name):
    source = copy_of(name)
    losses = [[path] for path in source.iterdir()]
    for lost in [*losses, *(list(source.glob(f"*mp_rank_0{rank}*")) for rank in (0, 1))]:
        for path in lost:
            path.rename(tmp_path / path.name)
        assert "_states.pt" in convert(source, code=3).err
        for path in lost:
            (tmp_path / path.name).rename(path)


@pytest.mark.parametrize("glob", ["*mp_rank_01_optim*", "*mp_rank_01_model*", "*mp_rank_01*"])
def test_a_rank_of_another_step(convert, saved, copy_of, glob):
    source = copy_of("stage-1")
    for path in (saved / "stage-1-earlier" / "global_step1").glob(glob):
        shutil.copy(path, source)
    assert "different steps" in convert(source, code=3).err


def test_exchanged_ranks(convert, copy_of):
    source = copy_of("fused")
    first, second = source.glob("*optim*")
    for path, data in ((first, second.read_bytes()), (second, first.read_bytes())):
        path.write_bytes(data)
    assert "another rank" in convert(source, code=3).err


O_PROJ = r"^model\.layers\.0\.self_attn\.o_proj\.weight$"
Q_PROJ = O_PROJ.replace("o_proj", "q_proj")


def maps(info):
    return info["affine_map"]["params"]


def piece(info):
    return maps(info)[Q_PROJ]["ranks"][1]["pieces"][0]


def call_replicated(info):
    info["tp_replicated_parameter_patterns"].append(Q_PROJ)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda info: info.clear(), "does not say how its tensors were split"),
        (lambda info: info.pop("affine_map"), "does not say how its tensors were split"),
        (lambda info: info["affine_map"].update(version=2), "version 2"),
        (lambda info: maps(info).pop(Q_PROJ), "q_proj.weight: the checkpoint does not say"),
        (lambda info: info["autotp_unsupported_parameter_patterns"].update({Q_PROJ: ""}), "q_proj"),
        (lambda info: piece(info).update(scale=0.5), "scaled"),
        (lambda info: piece(info).update(source=[0, [1, 24]]), "not a box"),
        (lambda info: piece(info).update(source=[0, [24, 1]]), "overlap"),
        (lambda info: piece(info).update(shape=[1, 24]), "exactly once"),
        (lambda info: maps(info).update({Q_PROJ: maps(info)[O_PROJ]}), "but its map says"),
        (call_replicated, "replicas disagree"),
    ],
)
def test_a_split_that_the_files_do_not_prove(convert, copy_of, edit, words):
    source = copy_of("stage-1")
    for path in source.glob("*model_states.pt"):
        state = torch.load(path, weights_only=False)
        edit(state[INFO])
        torch.save(state, path)
    assert words in convert(source, code=3).err


def test_copies_that_have_drifted_apart(convert, copy_of):
    path = copy_of("stage-0") / "mp_rank_01_model_states.pt"
    state = torch.load(path, weights_only=False)
    state["module"]["model.norm.weight"] += 1
    torch.save(state, path)
    assert "model.norm.weight" in convert(path.parent, code=(3, 4)).err


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if run.stage])
def test_universal_checkpoints(convert, saved, out, name):
    source = saved / f"{name}-universal"
    convert(source, "--select", "all", "--verify", "source")
    assert_same(exported(out), torch.load(saved / f"{name}.pt"))
    groups = (ckptcore.open_checkpoint(each).values for each in (source, saved / name))
    ours, zeros = (under("optimizer.", dict(values)) for values in groups)
    assert ours == zeros


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WIDE_RUNS if name != "idle-rank"])
def test_universal_checkpoints_of_four_ranks(convert, wide, out, name):
    convert(wide / f"{name}-universal", "--select", "all", "--verify", "source")
    assert_same(exported(out), torch.load(wide / f"{name}.pt"))


@pytest.mark.parametrize("name", ["stage-1", "no-tp-stage-1", "no-tp-stage-3"])
def test_a_universal_checkpoint_that_lost_a_file(convert, copy_of, tmp_path, name):
    source = copy_of(f"{name}-universal")
    norm = source / "zero" / "model.norm.weight"
    for path in [*source.glob("*.pt"), *norm.iterdir(), norm, source / "zero/optimizer_state.pt"]:
        path.rename(tmp_path / "lost")
        assert ".pt" in convert(source, code=3).err
        (tmp_path / "lost").rename(path)
    shutil.rmtree(source / "zero")
    convert(source, code=3)


@pytest.mark.parametrize("name", ["stage-1", "no-tp-stage-3"])
def test_a_damaged_universal_checkpoint(convert, copy_of, name):
    source = copy_of(f"{name}-universal")
    path = source / "zero" / "model.embed_tokens.weight" / "fp32.pt"
    data, other = path.read_bytes(), (source / "zero/model.norm.weight/fp32.pt").read_bytes()
    flipped = bytearray(data)
    flipped[len(data) // 2] ^= 1
    for damaged in (data[:-100], flipped, other):
        path.write_bytes(damaged)
        assert "fp32.pt" in convert(source, code=3).err


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("stage-1", {INFO: {}}, "does not say how its tensors were split"),
        ("no-tp-stage-1", {"module": None}, "pipeline-parallel"),
        ("no-tp-stage-1", {"num_experts": [4]}, "expert-parallel"),
    ],
)
def test_a_universal_checkpoint_of_other_parallelism(convert, copy_of, name, change, words):
    source = copy_of(f"{name}-universal")
    for path in source.glob("*model_states.pt"):
        torch.save(torch.load(path, weights_only=False) | change, path)
    assert words in convert(source, code=3).err
