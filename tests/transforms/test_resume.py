"""A run that is resumed under another trainer has the losses of the run that never stopped."""

import pytest

import ckptcore
from tests.support import ranks, resuming
from tests.support.resuming import losses_in, never_stopped

LIVE = {"to": "dcp", "names": "live", "ranks": 3}
# By the source's name: its model, and how two ranks save it.
SOURCES = {
    "zero-1": ("tied", resuming.save_deepspeed, 1),
    "zero-2": ("moe", resuming.save_deepspeed, 2),
    "zero-3": ("llama", resuming.save_deepspeed, 3),
    "fsdp2": ("llama", resuming.save_fsdp2),
    "fsdp2-tied": ("tied", resuming.save_fsdp2),
    "fsdp2-moe": ("moe", resuming.save_fsdp2),
    "verl": ("tied", resuming.save_verl),
    "verl-moe": ("moe", resuming.save_verl),
    "fsdp1": ("tied", resuming.save_verl_fsdp1, False),
    "fsdp1-own": ("llama", resuming.save_verl_fsdp1, True),
}
DEEPSPEED, VERL = {"to": "deepspeed"}, {"to": "verl", "ranks": 3}
# Per case: the source, the job, the optimizer's groups, and how three ranks resume.
MOVES = {
    "ZeRO-1 to FSDP2": ("zero-1", LIVE, 2, resuming.resume_fsdp2),
    "ZeRO-2 to FSDP2": ("zero-2", LIVE, 2, resuming.resume_fsdp2),
    "ZeRO-3 to FSDP2": ("zero-3", LIVE, 2, resuming.resume_fsdp2),
    "FSDP2 to ZeRO-1": ("fsdp2-tied", DEEPSPEED, 2, resuming.resume_deepspeed, 1),
    "FSDP2 to ZeRO-2": ("fsdp2-moe", DEEPSPEED, 2, resuming.resume_deepspeed, 2),
    "FSDP2 to ZeRO-3": ("fsdp2", DEEPSPEED, 2, resuming.resume_deepspeed, 3),
    "ZeRO-3 to ZeRO-2": ("zero-3", DEEPSPEED, 2, resuming.resume_deepspeed, 2),
    "verl to verl": ("verl", VERL, 1, resuming.resume_verl),
    "verl's experts to verl": ("verl-moe", VERL, 1, resuming.resume_verl),
    "FSDP1 to verl": ("fsdp1", VERL, 1, resuming.resume_verl),
    "FSDP1's own parameters to FSDP2": ("fsdp1-own", LIVE, 1, resuming.resume_fsdp2, 1),
    "verl to FSDP2": ("verl", LIVE, 1, resuming.resume_fsdp2, 1),
    "FSDP2 to verl": ("fsdp2-moe", VERL, 2, resuming.resume_verl, 2),
    "control": ("zero-3", LIVE, 2, resuming.resume_fsdp2, 2, True),
}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """One set of ranks saves all runs and another resumes them, since importing takes seconds."""
    folder = tmp_path_factory.mktemp("resume")
    saves = [(save, model, folder / name, *more) for name, (model, save, *more) in SOURCES.items()]
    ranks.run(resuming.each, 2, saves)
    resumes = []
    for case, (source, job, _, resume, *more) in MOVES.items():
        ckptcore.convert(
            {"source": folder / source, "dest": folder / case, "verify": "source"} | job
        )
        resumes.append((resume, SOURCES[source][0], folder / case, *more))
    ranks.run(resuming.each, 3, resumes)
    return folder


@pytest.mark.parametrize("case", MOVES)
def test_the_next_losses(resumed, case):
    source, _, groups, *_ = MOVES[case]
    got, want = losses_in(resumed / case), never_stopped(SOURCES[source][0], groups)
    assert got[0] == pytest.approx(want[0], 1e-4)
    assert (got == pytest.approx(want, 1e-4)) == (case != "control")


@pytest.mark.parametrize("case", ["FSDP2 to ZeRO-1", "verl to verl"])
def test_what_was_written_is_a_source_again(cli, resumed, case):
    cli("diff", resumed / MOVES[case][0], resumed / case)
    found = cli("inspect", resumed / case, "--json").json["optimizer"]
    assert (found["step"], len(found["groups"])) == (resuming.BEFORE, MOVES[case][2])
