"""`python -m benchmarks.idle_sweep [COUNT ...]` measures a sweep that finds nothing to do.

All checkpoints are steps of one run, which is the worst case, and each has its export. The figure
is the CPU time of the intake, without Prefect's start and requests.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ckptflow.intake.runs import position
from ckptflow.intake.status import describe_runs
from tests.intake.team import Team
from tests.support import training

ROUNDS = 5


def measure(count):
    """Return the CPU seconds of a first idle sweep without its cache, and of each later one."""
    with tempfile.TemporaryDirectory() as folder:
        team = Team(Path(folder))
        training.llama().save_pretrained(first := team.runs / "run/checkpoint-1")
        for step in range(2, count + 1):
            shutil.copytree(first, team.runs / f"run/checkpoint-{step}")
        assert list(team.sweep().values()) == ["published"] * count
        shutil.rmtree(team.models / ".ckptflow-cache")
        seconds = []
        for _ in range(1 + ROUNDS):
            position.cache_clear()  # each real sweep is a new process
            started = time.process_time()
            outcomes, observation = team.sweep_and_observe()
            describe_runs(team.site, observation)
            seconds.append(time.process_time() - started)
            assert {outcome.status for outcome in outcomes.values()} == {"exported earlier"}
        return seconds[0], seconds[1:]


if __name__ == "__main__":
    print("| Checkpoints | Idle sweep, CPU | Per checkpoint | Without its cache |")
    print("|--:|--:|--:|--:|")
    for count in map(int, sys.argv[1:] or (200, 2000)):
        uncached, later = measure(count)
        median = statistics.median(later)
        print(
            f"| {count:,} | {median:.2f} s ({min(later):.2f} to {max(later):.2f}) "
            f"| {1000 * median / count:.2f} ms | {uncached:.2f} s |",
            flush=True,
        )
