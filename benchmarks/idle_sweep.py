"""`python -m benchmarks.idle_sweep [COUNT ...]` measures a sweep that finds nothing to do.

All checkpoints are steps of one run, which is the worst case, and each has its export. The figure
is the CPU time of the intake, without Prefect's start and requests.
"""

import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ckptcore
from ckptflow.intake.runs import position
from ckptflow.intake.status import describe_runs
from tests.intake.team import Team
from tests.support.tensors import save_hf, weights

ROUNDS = 5
SIDE_FILES = ("trainer_state.json", "generation_config.json")


def measure(count):
    """Return the CPU seconds of each idle sweep after the first, which fills the cache."""
    with tempfile.TemporaryDirectory() as folder:
        team = Team(Path(folder))
        for step in range(1, count + 1):
            source = save_hf(weights(), team.runs / f"run/checkpoint-{step}")
            for name in SIDE_FILES:
                (source / name).write_text("{}")
            ckptcore.convert({"source": source, "dest": team.models / "run" / source.name})
        team.sweep()
        seconds = []
        for _ in range(ROUNDS):
            position.cache_clear()  # each real sweep is a new process
            started = time.process_time()
            outcomes, observation = team.sweep_and_observe()
            describe_runs(team.site, observation)
            seconds.append(time.process_time() - started)
            assert {outcome.status for outcome in outcomes.values()} == {"exported earlier"}
        return seconds


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # each export lacks a config
    print("| Checkpoints | Idle sweep, CPU | Per checkpoint |")
    print("|--:|--:|--:|")
    for count in map(int, sys.argv[1:] or (200, 2000)):
        seconds = measure(count)
        median = statistics.median(seconds)
        print(
            f"| {count:,} | {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) "
            f"| {1000 * median / count:.2f} ms |",
            flush=True,
        )
