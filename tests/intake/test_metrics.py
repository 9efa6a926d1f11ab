"""Retention by a gate's metrics, and what `ckptflow status` shows."""

import json
import shlex
import shutil

import pytest
import torch

from ckptcore import OptionError
from ckptflow.intake.site import BestRule
from tests.support import models, training
from tests.support.tensors import assert_same, exported

# It prints the loss that the checkpoint's generation config carries along, if there is one.
GATE = shlex.join(["sh", "-c", 'cat "$0/generation_config.json"'])


def save(team, name, seed=0, **metrics):
    (model := training.llama(seed)).save_pretrained(team.runs / name)
    (team.runs / name / "generation_config.json").write_text(json.dumps(metrics))
    return model.state_dict()


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(
    ("metric", "best", "kept"), [("loss", 2, [2, 4, 5]), ("max:loss", 1, [1, 3, 5])]
)
def test_keep_best_keeps_the_best_beside_the_newest(team, metric, best, kept, one_by_one):
    team.settings |= {"defaults": {"gate": GATE}, "keep_best": {"count": 2, "metric": metric}}
    states = {}
    for step, loss in enumerate([9, 1, 8, 2, 5], 1):
        states[step] = save(team, f"run/step-{step}", step, loss=loss)
        if one_by_one:
            team.export(f"run/step-{step}")
    team.sweep()
    assert team.exports() == [f"run/step-{step}" for step in kept]
    assert (team.models / "run/latest").read_text() == "step-5\n"
    named = (team.models / "run/best").read_text().strip()
    assert_same(exported(team.models / "run" / named), states[best])
    assert "published" not in team.sweep().values()
    shutil.rmtree(team.runs / "run")
    assert [step.metrics["loss"] for step in team.steps().values()] == [9, 1, 8, 2, 5]


def test_the_site_runs_every_export_and_keeps_the_best_by_its_loss(team, tmp_path):
    (tmp_path / "text").write_text("w3 w4 w5 w3 w4 w5")
    ids, losses = torch.tensor([[3, 4, 5, 3, 4, 5]]), {}
    for step in (1, 2, 3, 4):
        (model := models.tiny("llama", seed=step)).save_pretrained(team.runs / f"run/step-{step}")
        losses[f"step-{step}"] = model(ids, labels=ids).loss.item()
    models.tokenizer().save_pretrained(team.runs / "run")
    best, *_, third, worst = sorted(losses, key=losses.get)
    bounds = {"text": tmp_path / "text", "max_loss": losses[third] + 1e-3}
    team.settings |= {"defaults": bounds, "keep_best": {"count": 1, "metric": "loss"}}
    team.sweep()
    assert (team.models / "run/best").read_text() == f"{best}\n"
    steps = {step.name: step for step in team.steps().values()}
    assert steps[best].metrics["loss"] == pytest.approx(losses[best])
    assert steps[worst].state == "failed" and "--max-loss" in steps[worst].cause
    with pytest.raises(OptionError, match="site decides window"):
        team.export(f"run/{worst}", options={"window": 8})


def test_a_new_save_is_exported_although_its_old_export_was_removed(team):
    team.settings |= {"defaults": {"gate": GATE}, "keep_best": {"count": 1, "metric": "loss"}}
    for step, loss in ((1, 2), (2, 3)):
        save(team, f"run/step-{step}", step, loss=loss)
    team.sweep()
    save(team, "run/step-2", 9, loss=1)
    save(team, "run/step-3", 3, loss=4)
    team.export("run/step-3")
    team.sweep()
    assert (team.models / "run/best").read_text() == "step-2\n"


def test_metrics_of_different_gates_are_not_compared_and_best_does_not_dangle(team):
    team.settings |= {"keep_best": {"count": 1, "metric": "loss"}}
    for step, loss, gate in ((1, 5, GATE), (2, 1, f"env {GATE}"), (3, 2, f"env {GATE}")):
        team.settings["defaults"] = {"gate": gate}
        save(team, f"run/step-{step}", step, loss=loss)
        team.sweep()
    assert len(team.exports()) == 3 and (team.models / "run/best").read_text() == "step-2\n"
    team.settings |= {"keep_best": None, "keep": 1}
    team.sweep()
    assert team.exports() == ["run/step-3"] and not (team.models / "run/best").exists()


def test_a_mistyped_metric_removes_nothing(team):
    team.settings |= {"defaults": {"gate": GATE}, "keep_best": {"count": 1, "metric": "min:los"}}
    for step in (1, 2, 3):
        save(team, f"run/step-{step}", loss=step)
    team.sweep()
    assert len(team.exports()) == 3 and not (team.models / "run/best").exists()


@pytest.mark.parametrize(
    ("given", "is_lower_better"),
    [("eval_loss", True), ("gsm8k/acc", False), ("PPL", True), ("min:score", True)],
)
def test_a_metrics_direction(given, is_lower_better):
    assert BestRule(count=1, metric=given).is_lower_better == is_lower_better


@pytest.mark.parametrize("given", ["score", "reward_loss", "neg_loss", "min:"])
def test_a_direction_is_never_guessed(given):
    with pytest.raises(OptionError, match="which way is better"):
        BestRule.parse({"count": 1, "metric": given})


def test_status_lists_every_state_without_a_server_and_writes_nothing(cli, team):
    secret = f"env TOKEN=hunter2 {GATE}"
    team.settings |= {"defaults": {"gate": secret}, "keep": 2}
    team.settings["keep_best"] = {"count": 1, "metric": "loss"}
    for step, loss in enumerate([3, 1, 2, 4], 1):
        save(team, f"run/step-{step}", loss=loss)
    save(team, "run/step-5")
    (team.runs / "run/step-5/config.json").unlink()
    team.sweep()
    save(team, "run/step-3", seed=1, loss=2)
    save(team, "run/step-6")
    team.cancels = True
    team.sweep()
    save(team, "run/step-7")

    def files():
        return {path: path.read_bytes() for path in team.models.rglob("*") if path.is_file()}

    before = files()
    (run,) = cli("status", "--dest-root", team.models, "--json").json["runs"]
    states = ["removed", "exported", "stale", "exported", "failed", "cancelled", "waiting"]
    assert [(step["step"], step["state"]) for step in run["steps"]] == list(enumerate(states, 1))
    marked = {mark: [s["name"] for s in run["steps"] if s[mark]] for mark in ("latest", "best")}
    assert marked == {"latest": ["step-4"], "best": ["step-2"]}
    assert "config.json" in run["steps"][4]["cause"] and run["steps"][0]["metrics"] == {"loss": 3}
    lines = cli("status", "--dest-root", team.models).out.splitlines()
    assert lines[:3] == ["run", "  step-1  removed    loss=3", "  step-2  exported   best  loss=1"]
    assert files() == before
    assert not any(b"hunter2" in file.read_bytes() for file in team.models.glob(".ckptflow-*/*"))


def test_status_of_a_root_that_no_service_has_used(cli, team):
    save(team, "run/checkpoint-1")
    assert "--source-root" in cli("status", "--dest-root", team.models, code=2).err
    found = cli("status", "--dest-root", team.models, "--source-root", team.runs, "--json").json
    assert found["runs"][0]["steps"][0]["state"] == "waiting" and not team.models.exists()
