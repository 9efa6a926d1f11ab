"""`python -m tests.fuzz.run [SECONDS]` fuzzes each target with atheris.

What it finds lands in findings/, where test_mutations.py replays it.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

NAMES = (
    "zip",
    "pickle",
    "values",
    "colossal",
    "dcp",
    "dcp_by_torch",
    "safetensors",
    "placement",
    "spec",
)


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["ckptcore"]):
        from tests.fuzz.targets import FINDINGS, Targets

    targets = Targets(folder)
    FINDINGS.mkdir(exist_ok=True)
    (corpus := folder / "corpus").mkdir()
    (corpus / "seed").write_bytes(targets.seeds[name])
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", "-max_len=16384"]
    atheris.Setup(
        [name, str(corpus), f"-artifact_prefix={FINDINGS}/{name}-", *limits],
        partial(targets.fuzz, name),
    )
    atheris.Fuzz()


if __name__ == "__main__":
    seconds, *rest = sys.argv[1:] or ["60"]
    if rest:
        fuzz(rest[0], seconds, Path(rest[1]))
    failed = []
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            if subprocess.call([sys.executable, "-m", "tests.fuzz.run", seconds, name, scratch]):
                failed.append(name)
    sys.exit(f"Findings in: {failed}" if failed else 0)
