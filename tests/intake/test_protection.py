"""The service never destroys a good model, or anything of a user's."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import ckptcore
from ckptcore.storage.local import LocalStore
from tests.support import training
from tests.support.tensors import assert_same, digests, exported, flip_bit, save_dcp


def save(folder, seed=0):
    (model := training.llama(seed)).save_pretrained(folder)
    return model.state_dict()


@pytest.mark.parametrize("by_event", [False, True])
@pytest.mark.parametrize("lost", ["config.json", "generation_config.json"])
def test_refresh_keeps_a_model_whose_source_loses_a_file(team, lost, by_event):
    team.settings["refresh"] = True
    want = save(team.runs / "run/last")
    team.sweep()
    before = digests(team.models / "run/last", "*")
    (team.runs / "run/last" / lost).unlink()
    if by_event:
        with pytest.raises(ckptcore.SourceError, match=r"config"):
            team.export("run/last")
    else:
        assert team.sweep() == {"run/last": "failed"}
    assert digests(team.models / "run/last", "*") == before
    assert_same(AutoModelForCausalLM.from_pretrained(team.models / "run/last").state_dict(), want)


@pytest.mark.parametrize("setting", [{"keep": 1}, {"refresh": True}], ids=["keep", "refresh"])
def test_weights_that_a_user_has_changed_in_place_stay(team, setting):
    team.settings |= setting
    state = save(team.runs / "run/step-1")
    team.sweep()
    flip_bit(team.models / "run/step-1/model.safetensors", state["lm_head.weight"])
    edited = digests(team.models / "run/step-1", "*")
    for name in ("run/step-1", "run/step-2"):
        save(team.runs / name, seed=1)
    for _ in range(2):
        team.sweep()
    assert digests(team.models / "run/step-1", "*") == edited


def test_an_export_that_was_only_touched_is_still_ours(team):
    team.settings["keep"] = 1
    save(team.runs / "run/step-1")
    team.sweep()
    (team.models / "run/step-1/model.safetensors").chmod(0o444)
    save(team.runs / "run/step-2")
    team.sweep()
    assert team.exports() == ["run/step-2"]


def test_keep_leaves_the_trainers_best_step_also_after_its_checkpoints_are_gone(team):
    team.settings["keep"] = 1
    for step in (1, 2, 3):
        save(team.runs / f"run/checkpoint-{step}")
        state = {"best_model_checkpoint": "out/checkpoint-1"}
        (team.runs / f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
        team.sweep()
    assert team.exports() == ["run/checkpoint-1", "run/checkpoint-3"]
    shutil.rmtree(team.runs / "run")
    team.sweep()
    assert team.exports() == ["run/checkpoint-1", "run/checkpoint-3"]


@pytest.mark.parametrize("where", ["site", "run"])
def test_changed_options_make_an_export_stale_and_its_events_options_stay(team, where):
    state = save(team.runs / "run/step-1")
    team.export("run/step-1", options={"max_shard_size": "20kB"})
    team.events.clear()  # the server has forgotten the event by now
    assert team.sweep() == {"run/step-1": "exported earlier"}
    if where == "site":
        team.settings["defaults"] = {"dtype": "bf16"}
    else:
        (team.runs / "run/ckptflow.yaml").write_text("dtype: bf16")
    assert team.sweep() == {"run/step-1": "stale"}
    team.settings["refresh"] = True
    assert team.sweep() == {"run/step-1": "published"}
    want = {name: tensor.to(torch.bfloat16) for name, tensor in state.items()}
    assert_same(exported(team.models / "run/step-1"), want)
    assert len(digests(team.models / "run/step-1")) > 1
    assert team.sweep() == {"run/step-1": "exported earlier"}


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        "to: dcp\nranks: 2",
        "set: {rms_norm_eps: 0.001}\nexclude: lm_head*",
        "average: ../base:2\nassets: ../base\nverify: source",
        "lora: ../adapter\nrename: {'^model.norm': model.norm}",
    ],
)
def test_unchanged_options_leave_an_export_current(team, options, has_record):
    team.settings |= {"refresh": True, "only": "run"}
    for name in ("base", "run/step-1"):
        save(team.runs / name)
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(training.llama(), lora).save_pretrained(team.runs / "adapter")
    (team.runs / "run/ckptflow.yaml").write_text(options)
    assert team.sweep() == {"run/step-1": "published"}
    for kind in ("cache",) if has_record else ("cache", "exports", "contents"):
        shutil.rmtree(team.models / f".ckptflow-{kind}")
    assert team.sweep() == {"run/step-1": "exported earlier"}


def test_an_export_without_a_record_keeps_its_options_and_follows_later_changes(team):
    team.settings["refresh"] = True
    state = save(team.runs / "run/step-1")
    job = {"source": team.runs / "run/step-1", "dest": team.models / "run/step-1", "dtype": "bf16"}
    ckptcore.convert(job)
    assert team.sweep() == {"run/step-1": "exported earlier"}
    team.settings["defaults"] = {"max_shard_size": "10kB"}
    assert team.sweep() == {"run/step-1": "published"}
    assert len(digests(job["dest"])) > 1
    assert_same(exported(job["dest"]), {name: t.bfloat16() for name, t in state.items()})


def test_an_events_failure_holds_for_the_inner_folder_until_the_config_arrives(team):
    model, step = training.llama(), team.runs / "run/checkpoint-1"
    save_dcp({"model": model.state_dict()}, step / "pytorch_model_fsdp_0")
    with pytest.raises(ckptcore.SourceError, match=r"no config\.json"):
        team.export("run/checkpoint-1")
    assert team.steps()["run/checkpoint-1"].state == "failed"
    assert team.sweep() == {"run/checkpoint-1": "given up until its files change"}
    model.config.save_pretrained(team.runs / "run")
    assert team.sweep() == {"run/checkpoint-1": "published"}
    assert_same(exported(team.models / "run/checkpoint-1"), model.state_dict())


def test_an_idle_sweep_asks_storage_in_proportion_to_its_checkpoints(team, monkeypatch):
    calls, stat = [], LocalStore.stat
    monkeypatch.setattr(LocalStore, "stat", lambda *given: calls.append(1) or stat(*given))
    opened, open_file = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda *given: opened.append(1) or open_file(*given))
    save(team.runs / "run/step-0")

    def cost(count):
        for step in range(1, count):
            shutil.copytree(
                team.runs / "run/step-0", team.runs / f"run/step-{step}", dirs_exist_ok=True
            )
        team.sweep()
        team.sweep()
        calls.clear()
        opened.clear()
        assert set(team.sweep().values()) == {"exported earlier"}
        assert len(opened) <= 2  # the cache and the settings
        return len(calls)

    few, many = cost(4), cost(40)
    assert many <= 10 * few and many <= 40 * 16


def test_an_export_that_has_lost_its_weights_displaces_no_other(team):
    team.settings["keep"] = 1
    save(team.runs / "run/step-2")
    team.sweep()
    (team.models / "run/step-2/model.safetensors").unlink()
    want = save(team.runs / "run/step-1", seed=1)
    team.export("run/step-1")
    team.sweep()
    assert (team.models / "run/latest").read_text() == "step-1\n"
    assert_same(exported(team.models / "run/step-1"), want)
    damaged = team.steps()["run/step-2"]
    assert damaged.state == "failed" and "model.safetensors" in damaged.cause


def test_a_changed_option_does_not_excuse_a_lost_file(team):
    team.settings["refresh"] = True
    save(team.runs / "run/last")
    team.sweep()
    (team.runs / "run/last/generation_config.json").unlink()
    (team.runs / "run/ckptflow.yaml").write_text("dtype: bf16")
    assert team.sweep() == {"run/last": "failed"}
    assert (team.models / "run/last/generation_config.json").exists()


def test_a_refresh_is_tried_again_once_a_users_file_is_moved_away(team):
    team.settings["refresh"] = True
    save(team.runs / "run/last")
    team.sweep()
    (team.models / "run/last/notes.txt").write_text("mine")
    want = save(team.runs / "run/last", seed=1)
    assert team.sweep() == {"run/last": "failed"}
    (team.models / "run/last/notes.txt").unlink()
    team.sweep()
    assert_same(exported(team.models / "run/last"), want)


def test_the_trainer_may_delete_its_checkpoint_during_the_gate(team):
    want = save(team.runs / "run/step-1")
    team.settings["defaults"] = {"gate": ["sh", "-c", f"rm -r {team.runs}/run/step-1"]}
    team.export("run/step-1")
    assert_same(exported(team.models / "run/step-1"), want)
