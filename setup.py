"""Compiles `ckptcore/native` with the C compiler of the ziglang package.

The libraries are plain C, so building them needs neither a system compiler nor Python's headers.
The rest of the package is described in pyproject.toml.
"""

import os
import platform
import runpy
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

PACKAGE = Path("ckptcore/native")
BUILDS = runpy.run_path(str(PACKAGE / "builds.py"))
SOURCES = sorted(map(str, PACKAGE.glob("*.c")))
# A fused multiply-add rounds once where torch rounds twice.
FLAGS = ["-O3", "-ffp-contract=off", "-fvisibility=hidden", "-shared", "-s", "-Wall", "-Werror"]


def system() -> str:
    if sys.platform == "darwin":
        return "macos"
    return "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"


class BuildCore(build_ext):
    def run(self) -> None:
        folder = PACKAGE if self.inplace or self.editable_mode else self.build_lib / PACKAGE
        folder.mkdir(parents=True, exist_ok=True)
        names = BUILDS["file_names"]()
        for stale in folder.glob("core-*.so"):
            if stale.name not in names:
                stale.unlink()
        for cpu, name in zip(BUILDS["CPUS"], names, strict=True):
            if not (folder / name).exists():
                self.compile(cpu, folder / name)

    def compile(self, cpu: str, library: Path) -> None:
        compiler = sys.executable, "-m", "ziglang", "cc"
        target = f"--target={BUILDS['MACHINE']}-{system()}", f"-mcpu={cpu}"
        # By default zig's cache is in the home folder, which a build may not be allowed to write.
        cache = {"ZIG_GLOBAL_CACHE_DIR": os.path.abspath(self.build_temp)}
        command = [*compiler, *target, *FLAGS, *SOURCES, "-o", library]
        subprocess.run(command, env=cache | dict(os.environ), check=True)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("ckptcore.native.core", SOURCES)],
    cmdclass={"build_ext": BuildCore, "bdist_wheel": WheelForAnyPython},
)
