"""The forms of a torch optimizer's state that are read and written, and those that are refused."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from tests.support import models, resuming, training
from tests.support.tensors import FIXTURES, assert_same, load_dcp, under

LIVE = ("--to", "dcp", "--names", "live", "--verify", "source")


def trained(optimizer_of=resuming.adamw, name="tied"):
    optimizer = optimizer_of(model := resuming.build(name))
    training.steps(model, optimizer, 2)
    return model, optimizer


def save(folder, model, optimizer_state, **more):
    state = {"model": model.state_dict(), "optimizer": optimizer_state, **more}
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    model.config.save_pretrained(folder)
    return folder


def slots_in(folder):
    return under("optimizer.state.", load_dcp(folder))


def tensors_in(folder):
    return {name: value for name, value in load_dcp(folder).items() if torch.is_tensor(value)}


def by_name(model, optimizer):
    return training.gathered(get_state_dict(model, optimizer)[1]["state"])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("form", ["numbered", "flattened"])
def test_it_gets_the_nested_form(convert, tmp_path, out, form, groups):
    model, optimizer = trained(lambda model: resuming.adamw(model, groups))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flattened = get_state_dict(model, optimizer, options=options)[1]
    state = optimizer.state_dict() if form == "numbered" else flattened
    said = convert(save(tmp_path / "in", model, state, epoch=7), *LIVE).out
    assert_same(slots_in(out), by_name(model, optimizer))
    fresh = resuming.adamw(other := resuming.build("tied", 9), groups, lr=1.0)
    dcp.load(
        loaded := training.state_of(other, fresh) | {"epoch": 0}, checkpoint_id=out, no_dist=True
    )
    want = get_state_dict(model, optimizer)[1]["param_groups"]
    assert loaded["optimizer"]["param_groups"] == want and loaded["epoch"] == 7
    assert "Group 0 has lr 0.01, weight_decay 0.3" in said and "data loader's position" in said


def sorted_by_name(model):
    return torch.optim.AdamW([parameter for _, parameter in sorted(model.named_parameters())])


def half_of_the_norms(model):
    every = dict(model.named_parameters())
    first = [every.pop(name) for name in list(every) if "input_layernorm" in name]
    return torch.optim.AdamW([{"params": first}, {"params": list(every.values())}])


@pytest.mark.parametrize("optimizer_of", [sorted_by_name, half_of_the_norms])
def test_numbers_that_shapes_do_not_settle_are_refused(convert, tmp_path, optimizer_of):
    model, optimizer = trained(optimizer_of)
    source = save(tmp_path / "in", model, optimizer.state_dict())
    assert "cannot be moved" in convert(source, "--to", "deepspeed", code=2).err


def test_momentum_moves_alike_but_only_adam_goes_to_deepspeed(convert, tmp_path, out):
    model, optimizer = trained(lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9))
    source = save(tmp_path / "in", model, optimizer.state_dict())
    assert "momentum_buffer" in convert(source, "--to", "deepspeed", code=2).err
    convert(source, *LIVE)
    assert_same(slots_in(out), by_name(model, optimizer))


def test_factored_state_is_refused_by_name_and_still_reshards(cli, convert, tmp_path, out):
    model, optimizer = trained(lambda model: torch.optim.Adafactor(model.parameters()), "llama")
    source = save(tmp_path / "in", model, get_state_dict(model, optimizer)[1])
    assert "col_var" in convert(source, "--to", "megatron", "--select", "all", code=2).err
    assert "cannot be moved" in cli("inspect", source).out
    titan = convert(source, "--to", "dcp", "--names", "torchtitan", dest=tmp_path / "titan")
    assert "the model alone" in titan.warnings[0]
    convert(source, "--to", "dcp", "--ranks", 2)
    assert_same(tensors_in(out), tensors_in(source))


def test_parts_of_one_parameter_must_share_their_group(convert, tmp_path):
    def q_apart(model):
        every = dict(model.named_parameters())
        queries = [every.pop(name) for name in list(every) if "q_proj" in name]
        return torch.optim.AdamW([{"params": queries, "lr": 0.1}, {"params": list(every.values())}])

    model, optimizer = trained(q_apart, "llama")
    source = save(tmp_path / "in", model, get_state_dict(model, optimizer)[1])
    assert "grouped apart" in convert(source, "--to", "megatron", "--select", "all", code=2).err


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_frozen_weight_has_no_state_and_a_warning(convert, tmp_path, out, is_listed):
    def with_frozen_embedding(model):
        model.model.embed_tokens.requires_grad_(False)
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad or is_listed])

    model, optimizer = trained(with_frozen_embedding, "llama")
    source = save(tmp_path / "in", model, get_state_dict(model, optimizer)[1])
    convert(source, *LIVE)
    assert_same(slots_in(out), by_name(model, optimizer))
    said = convert(source, "--to", "deepspeed", "--verify", "source", dest=tmp_path / "universal")
    assert "embed_tokens" in said.warnings[0]


def test_torchtitan_gets_back_its_own_state(convert, tmp_path, out):
    fixture = FIXTURES / "titan-llama3"
    convert(fixture / "checkpoint", *LIVE, "--assets", fixture, dest=tmp_path / "live")
    convert(tmp_path / "live", "--to", "dcp", "--names", "torchtitan", "--verify", "source")
    assert_same(tensors_in(out), tensors_in(fixture / "checkpoint"))
    names = [
        {
            n
            for n in dcp.FileSystemReader(f).read_metadata().state_dict_metadata
            if "dataloader" not in n
        }
        for f in (fixture / "checkpoint", out)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize("target", ["deepspeed", "megatron"])
def test_a_trainer_that_needs_an_optimizer_says_so(convert, tmp_path, target):
    resuming.build("llama").save_pretrained(tmp_path / "in")
    assert "optimizer" in convert(tmp_path / "in", "--to", target, "--select", "all", code=2).err


@pytest.mark.parametrize(
    ("family", "there"),
    [
        ("qwen3_5", ("--to", "dcp", "--names", "torchtitan")),
        ("qwen3_moe", ("--to", "dcp", "--names", "torchtitan-0.4")),
        ("qwen3_vl", ("--to", "megatron", "--select", "all")),
        ("gemma3_text", ("--to", "megatron", "--select", "all")),
        ("llama", ("--to", "verl", "--ranks", 2)),
    ],
)
def test_there_and_back(convert, tmp_path, out, family, there):
    model = models.tiny(family)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    (optimizer := resuming.adamw(model)).step()
    state = training.state_of(model, optimizer)
    state["model"] = dict(reversed(state["model"].items()))
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    model.config.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", *there, dest=tmp_path / "there")
    convert(tmp_path / "there", "--to", "dcp", "--names", "live")
    assert_same(slots_in(out), by_name(model, optimizer))
    for number, group in enumerate(state["optimizer"]["param_groups"]):
        assert {*load_dcp(out)[f"optimizer.param_groups.{number}.params"]} == {*group["params"]}


def test_the_state_of_a_merged_adapter_is_refused(convert, tmp_path):
    model = get_peft_model(resuming.build("llama"), LoraConfig(target_modules=["q_proj"]))
    training.steps(model, optimizer := resuming.adamw(model, 1), 2)
    source = save(tmp_path / "in", model, get_state_dict(model, optimizer)[1])
    options = ("--lora-alpha", 8, "--to", "megatron", "--select", "all")
    assert "cannot be moved" in convert(source, *options, code=2).err


def test_trainers_own_optimizer_file_is_named(convert, tmp_path):
    model, optimizer = trained()
    model.save_pretrained(tmp_path / "in")
    torch.save(optimizer.state_dict(), tmp_path / "in" / "optimizer.pt")
    assert "optimizer.pt" in convert(tmp_path / "in", "--to", "verl", "--ranks", 2, code=2).err
