"""The service never destroys a good model, or anything of a user's."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import ckptcore
from tests.support import training
from tests.support.tensors import assert_same, digests, exported, flip_bit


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
        with pytest.raises(ckptcore.SourceError, match=lost):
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


def test_an_idle_sweep_asks_storage_in_proportion_to_its_checkpoints(team, monkeypatch):
    from ckptcore.storage.local import LocalStore

    calls, stat = [], LocalStore.stat
    monkeypatch.setattr(LocalStore, "stat", lambda *given: calls.append(1) or stat(*given))
    save(team.runs / "run/step-0")

    def cost(count):
        for step in range(1, count):
            shutil.copytree(
                team.runs / "run/step-0", team.runs / f"run/step-{step}", dirs_exist_ok=True
            )
        team.sweep()
        team.sweep()
        calls.clear()
        assert set(team.sweep().values()) == {"exported earlier"}
        return len(calls)

    few, many = cost(4), cost(40)
    assert many <= 10 * few and many <= 40 * 16
