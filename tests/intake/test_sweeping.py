"""What a sweep exports, replaces and removes."""

import shutil

import pytest
import torch

import ckptcore
from ckptflow.intake import sweep
from ckptflow.intake.runs import position
from tests.formats.test_megatron_source import MOE, STEP
from tests.support import training
from tests.support.tensors import assert_same, exported, save_hf, saved_long_ago, weights


@pytest.fixture(autouse=True)
def bare_weights_are_exported(team):
    team.settings["allow_unloadable"] = True


@pytest.mark.parametrize(
    ("path", "run", "step"),
    [
        ("a/checkpoint-5/global_step5", "a", "a/checkpoint-5"),
        ("a/global_step_5/actor/dist_ckpt", "a", "a/global_step_5"),
        ("a/checkpoints/epoch=1-step=5-loss=0.3-v1.ckpt", "a", ...),
        ("a/step1/checkpoint-5", "a/step1", ...),
        ("a/step1/iter_0000005", "a/step1", ...),
        ("a/step1/final", "a/step1", None),
        ("a/step1_sft", "a", None),
        ("a/epoch3-lr1e-4", "a", None),
        ("a/ckpt-7b", "a", None),
    ],
)
def test_what_is_a_step(path, run, step):
    step = path if step is ... else step
    assert position(f"/r/{path}", "/r") == (f"/r/{run}", step and f"/r/{step}")


def test_keep_leaves_other_runs_and_names_that_are_meant_to_last(team):
    team.settings["keep"] = 1
    for name in ("step1/checkpoint-1", "step1/final", "step2/checkpoint-1"):
        save_hf(weights(), team.runs / "chat" / name)
    team.export("chat/step2/checkpoint-1", name="chat/step2/best")
    team.sweep()
    for name in ("checkpoint-2", "latest"):  # which is also the name of --keep's file
        save_hf(weights(), team.runs / "chat/step2" / name)
        assert team.sweep()[f"chat/step2/{name}"] == "published"
    assert team.exports() == ["chat/step1/final", "chat/step2/best", "chat/step2/latest-model"]


@pytest.mark.parametrize(
    ("name", "by_hand", "is_replaced"),
    [
        ("prod", False, True),
        ("run-7-prod", False, True),
        ("v1", False, False),
        ("prod", True, False),
    ],
)
def test_refresh_replaces_only_what_follows_its_source(team, name, by_hand, is_replaced):
    team.settings["refresh"] = True
    source = save_hf(weights(), team.runs / "run-7/last")
    if by_hand:
        ckptcore.convert({"source": source, "dest": team.models / name})
    else:
        team.export("run-7/last", name=name)
    save_hf(weights(seed=1), source)
    assert team.sweep() == {"run-7/last": "published"}
    want = {name: 1} if is_replaced else {name: 0, "run-7/last": 1}
    assert team.exports() == sorted(want)
    for each, seed in want.items():
        assert_same(exported(team.models / each), weights(seed=seed))
    assert team.sweep() == {"run-7/last": "exported earlier"}


def test_an_event_for_a_whole_run_stands_for_one_step(team):
    run = shutil.copytree(MOE / "checkpoint", team.runs / "run")
    shutil.copy(MOE / "config.json", run)
    shutil.copytree(MOE / STEP, run / "iter_0000005")
    team.export("run", name="named")
    assert team.sweep() == {"run/iter_0000010": "exported earlier", "run/iter_0000005": "published"}
    assert team.exports() == ["named", "run/iter_0000005"]


def test_another_sources_export_is_in_the_way_unless_the_root_has_moved(team):
    for name in ("tmp", "step-1"):
        save_hf(weights(), team.runs / "run" / name)
    team.export("run/tmp", name="run/last")
    team.export("run/step-1")
    shutil.rmtree(team.runs / "run/tmp")
    save_hf(weights(seed=1), team.runs / "run/last")
    assert team.sweep() == {"run/last": "failed", "run/step-1": "exported earlier"}
    team.settings["source_root"] = team.runs.rename(team.runs.with_name("moved"))
    assert team.sweep() == {"run/last": "failed", "run/step-1": "exported earlier"}


def test_keep_follows_a_run_that_has_started_again(team):
    team.settings["keep"] = 1
    save_hf(weights(), team.runs / "run/step-8")
    team.sweep()
    saved_long_ago(team.models)
    shutil.rmtree(team.runs / "run")
    save_hf(weights(seed=1), team.runs / "run/step-2")
    team.sweep()
    assert team.exports() == ["run/step-2"]
    assert (team.models / "run/latest").read_text() == "step-2\n"


def test_keep_leaves_the_last_export_that_loads(team):
    team.settings["keep"] = 1
    training.llama().save_pretrained(team.runs / "run/step-1")
    for step in (2, 3, 4):
        team.sweep()
        save_hf(weights(), team.runs / f"run/step-{step}")
    assert team.exports() == ["run/step-1", "run/step-3"]
    assert (team.models / "run/latest").read_text() == "step-1\n"


def test_an_average_is_not_its_last_checkpoint(team):
    for step in (1, 2):
        save_hf(weights(seed=step), team.runs / f"run/step-{step}")
    team.export("run", name="soup", options={"average_last": 2})
    assert team.sweep() == {"run/step-1": "published", "run/step-2": "published"}


def test_an_export_whose_job_is_not_understood_fails_once_and_stays(team):
    save_hf(weights(), team.runs / "run/step-1")
    team.sweep()
    manifest = team.models / "run/step-1/ckptflow.json"
    manifest.write_text(
        manifest.read_text().replace('"job": {', '"job": {"of_a_later_version": 1,')
    )
    shutil.rmtree(team.models / ".ckptflow-cache")
    assert team.sweep() == {"run/step-1": "failed"}
    assert team.sweep() == {"run/step-1": "given up until its files change"}
    assert_same(exported(manifest.parent), weights())


def test_a_link_to_a_checkpoint_is_no_second_one(team):
    (team.runs / "run").mkdir(parents=True)
    torch.save({"state_dict": weights()}, team.runs / "run/epoch=1.ckpt")
    (team.runs / "run/last.ckpt").symlink_to("epoch=1.ckpt")
    assert team.sweep() == {"run/epoch=1.ckpt": "published"}


def test_a_save_that_never_finishes_fails_in_the_end(team, monkeypatch):
    file = save_hf(weights(), team.runs / "run/step-1") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-8])
    saved_long_ago(team.runs)  # as a copy that keeps times has it while it is under way
    assert team.sweep() == team.sweep() == {"run/step-1": "unfinished"}
    monkeypatch.setattr(sweep, "ABANDONED_SECONDS", 0)
    assert team.sweep() == {"run/step-1": "failed"}
