"""A save that died over an older one is refused, and a copy with any file times is not."""

import os
import shutil
from itertools import permutations

import pytest
import torch

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, under, weights

NOW, HOUR = 1.7e9, 3600


def set_times(folder, times):
    for path in folder.iterdir():
        os.utime(path, (NOW + times.get(path.name, 0),) * 2)


def died_over(tmp_path, old, new, files=2):
    """The folder `step`, in which the save of `new` has replaced only the first file."""
    for name, state in (("step", old), ("next", new)):
        save_dcp(state, tmp_path / name, thread_count=files)
    shutil.copyfile(tmp_path / "next/__0_0.distcp", tmp_path / "step/__0_0.distcp")
    return tmp_path / "step"


def with_counters(seed, step_of):
    """Every tensor has the same size, so that the counters are spread evenly over the files."""
    model = weights(seed, count=12)
    slots = {name: {"step": torch.tensor(float(step_of(n)))} for n, name in enumerate(model)}
    return {"model": model, "optimizer": {"state": slots}}


@pytest.mark.parametrize("pause", [60, HOUR])
@pytest.mark.parametrize("files", [2, 3])
def test_the_pause_before_a_later_save(convert, tmp_path, pause, files):
    source = died_over(tmp_path, weights(0), weights(1), files)
    set_times(source, {"__0_0.distcp": pause})
    assert "__0_0.distcp" in convert(source, code=3).err


def test_a_moved_folder_keeps_its_pause(convert, tmp_path):
    source = died_over(tmp_path, weights(0), weights(1), files=3).rename(tmp_path / "moved")
    set_times(source, {"__0_0.distcp": HOUR})
    assert "different saves" in convert(source, code=3).err


@pytest.mark.parametrize("target", ["hf", "dcp"])
def test_step_counters_show_it_after_a_copy(convert, tmp_path, target):
    source = died_over(tmp_path, with_counters(0, lambda _: 100), with_counters(1, lambda _: 200))
    set_times(source, {})
    error = convert(source, "--to", target, code=3).err
    assert "__0_1.distcp" in error and "step 100" in error and "step 200" in error


@pytest.mark.parametrize("lagging", [{0}, {1}, {0, 1, 2, 3}, {3, 4, 9}, set(range(6, 12))])
@pytest.mark.parametrize("layout", [{"thread_count": 3}, {"single_file_per_rank": False}])
def test_parameters_that_were_frozen_for_a_while_pass(convert, tmp_path, out, lagging, layout):
    state = with_counters(0, lambda number: 40 if number in lagging else 100)
    convert(save_dcp(state, tmp_path / "in", **layout))
    assert_same(exported(out), state["model"])


@pytest.mark.parametrize("pace", [0, 5, HOUR])
def test_a_copy_in_any_order_at_any_pace(convert, tmp_path, out, pace):
    source = save_dcp(weights(), tmp_path / "in", thread_count=2)
    for order in permutations(path.name for path in source.iterdir()):
        set_times(source, {name: pace * place for place, name in enumerate(order)})
        assert ".metadata" not in convert(source, "--overwrite").err
        assert_same(exported(out), weights())


def test_a_restarted_run_that_died_over_the_same_step(convert, tmp_path):
    source = died_over(tmp_path, with_counters(0, lambda _: 100), with_counters(1, lambda _: 100))
    set_times(source, {"__0_0.distcp": HOUR})
    assert "different saves" in convert(source, code=3).err


def test_a_pause_that_a_copy_can_explain_is_a_warning(convert, tmp_path, out):
    source = shutil.copytree(save_dcp(weights(), tmp_path / "in", thread_count=2), tmp_path / "b")
    set_times(source, {"__0_0.distcp": HOUR})
    assert "copied slowly" in convert(source).err
    assert_same(exported(out), weights())


def test_a_real_runs_copy_with_the_metadata_first(convert, trained, tmp_path, out):
    source = shutil.copytree(trained / "checkpoint", tmp_path / "in")
    set_times(source, {f"__{rank}_0.distcp": HOUR * (rank + 1) for rank in range(3)})
    assert not convert(source, "--json").json["warnings"]
    assert_same(exported(out), under("model.", training.expected(trained)["tensors"]))
