"""`python -m tests.fuzz.core [SECONDS]` fuzzes the compiled core under two sanitisers.

It needs clang with its runtime, since zig ships neither libFuzzer nor AddressSanitizer.
`CC` names another clang.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ckptcore.native.builds import FOLDER

FLAGS = ["-O1", "-g", "-march=native", "-fsanitize=fuzzer,address,undefined"]

if __name__ == "__main__":
    (seconds,) = sys.argv[1:] or ["60"]
    sources = [Path(__file__).with_suffix(".c"), *FOLDER.glob("*.c")]
    with tempfile.TemporaryDirectory() as scratch:
        compiler, program = os.environ.get("CC", "clang"), f"{scratch}/core"
        options = [*FLAGS, "-fno-sanitize-recover=all", "-I", FOLDER, "-o", program]
        subprocess.run([compiler, *options, *sources], check=True)
        limits = [f"-max_total_time={seconds}", "-timeout=5", "-use_value_profile=1"]
        sys.exit(subprocess.call([program, *limits, "-len_control=0", "-max_len=256"]))
