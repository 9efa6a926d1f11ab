"""From a checkpoint to its export's name and options, and what becomes of that export later."""

import os
import shutil
from itertools import permutations

import pytest
import torch

import ckptcore
from ckptcore.errors import SourceError, TakenError
from ckptflow.client.events import payload_of
from ckptflow.intake.discovery import find_checkpoints
from ckptflow.intake.jobs import make_job
from ckptflow.intake.listings import Listings
from ckptflow.intake.remedies import FLAGS_ARE_KEYS, service_remedies
from ckptflow.intake.runs import title
from ckptflow.intake.site import Payload
from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, save_hf, saved_long_ago, weights


@pytest.fixture(autouse=True)
def bare_weights_are_exported(team):
    team.settings["allow_unloadable"] = True


def save_pickled(tensors, folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(tensors, folder / "pytorch_model.bin")


@pytest.mark.parametrize("save", [save_hf, save_pickled])
@pytest.mark.parametrize("order", list(permutations(["run", "run/checkpoint-1", "run/final"])))
def test_a_final_model_and_its_checkpoints_in_any_order(team, order, save):
    seeds = {"run/checkpoint-1": 1, "run/final": 2, "run": 3}
    for name, seed in seeds.items():
        save(weights(seed=seed), team.runs / name)
    for status in ("published", "unchanged"):
        assert {team.export(name).status for name in order} == {status}
    for name, seed in seeds.items():
        dest = team.models / ("run/final-model" if name == "run" else name)
        assert_same(exported(dest), weights(seed=seed))
    swept = [
        make_job(team.site, Payload(source=f.source), f.name)
        for f in find_checkpoints(team.site, Listings())
    ]
    assert {ckptcore.convert(job).status for job in swept} == {"unchanged"} and len(swept) == 3


def test_an_export_that_is_in_the_way_stays_where_it_is(team):
    save_hf(weights(), team.runs / "run")
    team.export("run")
    save_hf(weights(seed=1), team.runs / "run/checkpoint-1")
    team.export("run/checkpoint-1")
    assert team.export("run").status == "unchanged"
    assert team.exports() == ["run", "run-checkpoints/checkpoint-1"]


def test_options_by_nearness(team):
    save_dcp(weights(), team.runs / "team/run/step-1")
    save_hf(weights(), team.runs / "team/base")
    team.settings["defaults"] = {"dtype": "fp32", "max_shard_size": 7, "verify": "source"}
    (team.runs / "team/ckptflow.yaml").write_text("dtype: fp16\nassets: base\nkeep-dtype: x")
    (team.runs / "team/run/ckptflow.yml").write_text(
        "Max-Shard-Size: 8\ndtype: bf16\ndiff: ../base"
    )
    job = team.job("team/run/step-1", options={"max_shard_size": 9})
    assert (job.verify, job.keep_dtype, job.dtype, job.max_shard_size) == (
        "source",
        ("x",),
        "bf16",
        9,
    )
    assert job.assets == job.diff[0] == str(team.runs / "team/base")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gate: 'true'", "may not set gate"),
        ("--Gate: [sh]", "may not set gate"),
        ("gate-timeout: 99999", "may not set gate_timeout"),
        ("overwrite: yes", "may not set overwrite"),
        ("assets: ../..", "outside the source root"),
        ("base: Qwen/Qwen3-8B", "--allow-hub Qwen/Qwen3-8B"),
        ("assets: hf://ours/../Qwen/Qwen3-8B", "outside the source root"),
        ("step: latest", "cannot have step"),
        ("dtpye: bf16", "ckptflow.yaml.*Did you mean dtype"),
    ],
)
def test_a_runs_file_is_fenced(team, text, cause):
    save_dcp(weights(), team.runs / "run/step-1")
    (team.runs / "run/ckptflow.yaml").write_text(text)
    team.settings["allow_hub"] = "ours/*"
    with pytest.raises(ckptcore.OptionError, match=cause):
        team.job("run/step-1")


def test_allowed_hub_ids(team):
    team.settings["allow_hub"] = "ours/*"
    job = team.job("run/step-1", options={"assets": "ours/model"})
    assert job.assets == "hf://ours/model" and job.assets in job.within


def test_an_export_is_stale_when_its_content_would_differ(team):
    source = save_hf(weights(), team.runs / "run/last")
    team.export("run/last", options={"dtype": "bf16"})
    save_hf(weights(), source)
    assert not team.is_stale("run/last")
    times = (source / "model.safetensors").stat()
    save_hf(weights(seed=1), source)
    os.utime(source / "model.safetensors", (times.st_atime - 99, times.st_mtime - 99))
    assert team.is_stale("run/last")
    with pytest.raises(ckptcore.StorageError, match="already holds"):
        team.export("run/last")
    team.settings["refresh"] = True
    save_hf(weights(seed=2), team.runs / "other")
    with pytest.raises(ckptcore.StorageError, match="already holds"):
        team.export("other", name="run/last")
    team.export("run/last")
    assert_same(exported(team.models / "run/last"), weights(seed=1))
    assert not team.is_stale("run/last")


def test_a_config_that_arrives_later_in_the_runs_folder(team):
    model = training.llama()
    save_dcp(model.state_dict(), team.runs / "run/checkpoints/step-1")
    assert not team.export("run/checkpoints/step-1").loads
    assert not team.is_stale("run/checkpoints/step-1")
    model.config.save_pretrained(team.runs / "run")
    assert team.is_stale("run/checkpoints/step-1")
    team.settings["refresh"] = True
    assert team.export("run/checkpoints/step-1").loads


def test_keep_removes_only_older_steps_of_our_own(team):
    steps = [f"run/checkpoint-{n}" for n in (1, 2, 3, 9, 10)]
    others = ["run/best", "101/final", "102/final", "103", "104", "sft-step5", "sft-step6"]
    for name in (*others, *steps, "run"):
        save_hf(weights(), team.runs / name)
    saved_long_ago(team.runs / "run/best")
    for name in (*others, *steps, "run"):
        team.export(name)
    by_hand = {"source": team.runs / steps[0], "dest": team.models / "run/checkpoint-1-bf16"}
    ckptcore.convert(by_hand | {"dtype": "bf16"})
    (team.models / "run/checkpoint-2/notes.txt").write_text("mine")
    team.settings["keep"] = 2
    team.sweep()
    kept = ["run/checkpoint-1-bf16", "run/checkpoint-2", "run/checkpoint-10", "run/final"]
    assert team.exports() == sorted(others + kept)
    assert (team.models / "run/latest").read_text() == "final\n"
    assert all((team.runs / name / "model.safetensors").exists() for name in steps)
    assert team.steps()[steps[3]].state == "removed"
    save_hf(weights(seed=1), team.runs / steps[3])
    assert team.steps()[steps[3]].state != "removed"


def test_keep_counts_steps_and_leaves_a_strangers_latest(team):
    names = [f"rl/global_step_{n}/{role}" for n in (9, 10) for role in ("actor", "critic")]
    for name in names:
        save_hf(weights(), team.runs / name)
        team.export(name)
    shutil.rmtree(team.runs / "rl/global_step_9")
    (team.models / "rl/latest").write_text("mine")
    team.settings["keep"] = 1
    team.sweep()
    assert team.exports() == names[2:] and (team.models / "rl/latest").read_text() == "mine"
    assert not (team.models / "rl/global_step_9").exists()


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"skip": "base/"}, "a/final a/step-1 b/step-1"),
        ({"only": ["*/final", "./b"]}, "a/final b/step-1"),
        ({"only": "*/step-*", "skip": "a"}, "b/step-1"),
    ],
)
def test_only_and_skip(team, settings, want):
    for name in ("base/llama", "a/step-1", "a", "b/step-1"):
        save_hf(weights(), team.runs / name)
    team.settings |= settings
    assert sorted(found.path for found in find_checkpoints(team.site, Listings())) == want.split()


def test_titles_tell_the_run():
    assert (
        title("/r/sft/checkpoint-5/pytorch_model_fsdp_0") == "sft/checkpoint-5/pytorch_model_fsdp_0"
    )
    assert title("/r/sft/checkpoints/last.ckpt") == "sft/checkpoints/last.ckpt"
    assert title("s3://me:pw@r/team/sft/step-5", "s3://r") == "team/sft/step-5"


def test_a_remedy_is_worded_for_the_service_by_the_errors_type():
    def remedy_of(error):
        with pytest.raises(type(error)) as caught, service_remedies(), service_remedies():
            raise error
        assert caught.value.cause == "Wrong with --dtype."
        return caught.value.remedy

    cause = "Wrong with --dtype."
    assert remedy_of(SourceError(cause, "Pass --assets.")) == f"Pass --assets. {FLAGS_ARE_KEYS}"
    assert remedy_of(SourceError(cause, "Restore it.")) == "Restore it."
    assert "another `name`" in remedy_of(TakenError(cause, "Pass --overwrite."))


def test_notify_makes_the_paths_of_options_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("a")
    options = {"File-Map": "a", "average": ["a:2", "b"], "base": "Qwen/Qwen3", "select": "a"}
    sent = options | {"File-Map": f"{tmp_path}/a", "average": [f"{tmp_path}/a:2", "b"]}
    options |= {"lora": ["a", "a"], "source-names": "a"}
    sent |= {"lora": [f"{tmp_path}/a"] * 2, "source-names": f"{tmp_path}/a"}
    assert payload_of("a", None, options) == {"source": f"{tmp_path}/a", "options": sent}
