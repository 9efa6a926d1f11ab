"""Any order of saves, edits, events, sweeps and restarts leaves the service's promises intact."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ckptcore.errors import CkptError
from tests.intake.team import Team
from tests.support import training
from tests.support.tensors import digests, exported, save_hf

STEPS = st.sampled_from([f"run/checkpoint-{n}" for n in (1, 2, 3)] + ["run/last", "other/step-1"])
SETTINGS = st.fixed_dictionaries(
    {
        "refresh": st.sampled_from([True, True, False]),
        "keep": st.sampled_from([1, 2, None]),
        "allow_unloadable": st.booleans(),
        "defaults": st.sampled_from([{}, {"dtype": "bf16"}]),
    }
)
MARKED = "model.norm.weight"  # filled with the number of the save


@cache
def model():
    llama = training.llama(num_hidden_layers=1)
    return llama.state_dict(), llama.config.to_dict()


class Service(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.team, self.numbers = Team(self.folder), count(1)
        self.team.runs.mkdir()
        self.saves = {}  # the number of each checkpoint's current save
        self.damaged = set()  # the numbers of the saves that cannot be exported
        self.cancelled = set()  # the numbers of the saves that are not to be exported
        self.users_files = {}  # the content of each file that a user has written
        self.loading = set()  # the exports that had a config at the last look

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(chosen=SETTINGS, step=STEPS)
    def start(self, chosen, step):
        self.change_the_settings(chosen)
        self.save(step, "whole")
        self.sweep()

    @rule(step=STEPS, how=st.sampled_from(["whole", "whole", "without a config", "with NaN"]))
    def save(self, step, how):
        """For the first time, or again."""
        self.delete(step)
        state, config = model()
        number = self.saves[step] = next(self.numbers)
        tensors = state | {MARKED: torch.full_like(state[MARKED], number)}
        if how == "with NaN":
            tensors["lm_head.weight"] = state["lm_head.weight"] * float("nan")
            self.damaged.add(number)
        folder = save_hf(tensors, self.team.runs / step, how != "without a config" and config)
        for file in folder.iterdir():  # the file system's clock may be too coarse to order saves
            os.utime(file, (1e9 + number, 1e9 + number))

    @rule(step=STEPS)
    def delete(self, step):
        shutil.rmtree(self.team.runs / step, ignore_errors=True)
        self.saves.pop(step, None)

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def lose_the_config(self, data):
        step = data.draw(st.sampled_from(sorted(self.saves)))
        (self.team.runs / step / "config.json").unlink(missing_ok=True)
        self.cancelled.discard(self.saves[step])  # other files are another save

    @precondition(lambda self: self.team.exports())
    @rule(data=st.data(), name=st.sampled_from(["model.safetensors", "notes.txt"]))
    def edit_an_export(self, data, name):
        file = self.team.models / data.draw(st.sampled_from(self.team.exports())) / name
        content = file.read_bytes() if file.exists() else b"mine"
        self.users_files[file] = content[:-4] + next(self.numbers).to_bytes(4)
        file.write_bytes(self.users_files[file])

    @precondition(lambda self: self.saves)
    @rule(data=st.data(), name=st.sampled_from([None, None, "prod", "v9"]), cancels=st.booleans())
    def send_an_event(self, data, name, cancels):
        step = data.draw(st.sampled_from(sorted(self.saves)))
        self.cancelled.discard(self.saves[step])
        self.team.cancels = cancels
        try:
            result = self.team.export(step, name=name)
        except CkptError as error:
            self.cancelled |= {self.saves[step]} if error.exit_code == 130 else set()
        else:
            assert self.number_in(result.dest) == self.saves[step]
        self.team.cancels = False

    @rule(chosen=SETTINGS)
    def change_the_settings(self, chosen):
        self.team.settings |= chosen

    @rule(loses_the_cache=st.booleans())
    def restart(self, loses_the_cache):
        """With a server that has forgotten the events. Only storage remains."""
        self.team.events.clear()
        if loses_the_cache:
            shutil.rmtree(self.team.models / ".ckptflow-cache", ignore_errors=True)

    @rule()
    def sweep(self):
        before = self.exported_numbers()
        outcomes = self.team.sweep()
        after = self.exported_numbers()
        assert not self.cancelled & (after - before)
        assert not self.damaged & after
        assert outcomes.keys() == self.saves.keys()
        for step, outcome in outcomes.items():  # each ends exported, or says why it is not
            if outcome in ("published", "exported earlier"):
                assert self.saves[step] in after or self.team.site.keep or self.was_removed(step)
            elif outcome == "older than those kept":
                assert self.team.site.keep or self.was_removed(step)
            else:
                assert outcome in (
                    "failed",
                    "given up until its files change",
                    "stale",
                    "cancelled",
                )
        self.check_that_a_second_sweep_changes_nothing()

    def check_that_a_second_sweep_changes_nothing(self):
        before = {name: digests(self.team.models / name, "*") for name in self.team.exports()}
        assert "published" not in self.team.sweep().values()
        assert {n: digests(self.team.models / n, "*") for n in self.team.exports()} == before

    def was_removed(self, step):
        return any(s.state == "removed" for n, s in self.team.steps().items() if n == step)

    def number_in(self, dest):
        return int(exported(dest)[MARKED][0])

    def exported_numbers(self):
        return {self.number_in(self.team.models / name) for name in self.team.exports()}

    @invariant()
    def nothing_of_a_users_is_removed(self):
        for file, content in self.users_files.items():
            assert file.read_bytes() == content
        for step, number in self.saves.items():
            assert self.number_in(self.team.runs / step) == number

    @invariant()
    def a_model_that_loads_is_never_replaced_by_one_that_does_not(self):
        exports = set(self.team.exports())
        loading = {name for name in exports if (self.team.models / name / "config.json").exists()}
        assert self.loading & exports <= loading
        had_steps = any(name.startswith("run/checkpoint") for name in self.loading)
        assert not had_steps or any(name.startswith("run/") for name in loading)
        self.loading = loading

    @invariant()
    def latest_names_an_export(self):
        for file in self.team.models.glob("**/latest"):
            with suppress(IsADirectoryError):
                named = file.parent / file.read_text().strip()
                assert json.loads((named / "ckptflow.json").read_text())


TestService = Service.TestCase
TestService.settings = settings(
    max_examples=int(os.environ.get("CKPTFLOW_EXAMPLES", 20)),
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
