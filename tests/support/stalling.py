"""`python stalling.py MARK BYTES MODULE ARGS...` runs a module whose disk gets slow mid-write.

After BYTES have been written, it creates the file MARK, and from then on every write takes a
second. A test can so act in the middle of a run without racing it.
"""

import os
import runpy
import sys
import time
from pathlib import Path

from ckptcore.api import convert


def stall_after(mark, count):
    real, written = os.pwrite, [0]

    def pwrite(descriptor, data, offset):
        written[0] += len(data)
        if written[0] > count:
            with open(mark, "a") as file:
                file.write(f"{os.getpid()}\n")
            time.sleep(1)
        return real(descriptor, data, offset)

    os.pwrite = pwrite


def command(mark, count, module, *arguments):
    return [sys.executable, "-P", Path(__file__), mark, count, module, *arguments]


if __name__ == "__main__":
    _, mark, count, *sys.argv = sys.argv
    stall_after(mark, int(count))
    convert.FILES_AT_ONCE = 1  # so that --direct finishes its files in their order
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
