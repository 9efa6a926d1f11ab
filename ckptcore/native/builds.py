"""The builds of the core for each kind of CPU, and their files. `setup.py` reads this file too."""

import platform
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent
MACHINE = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())

_CPUS = {
    "x86_64": ["baseline", "x86_64_v3+pclmul", "x86_64_v4+pclmul"],
    "aarch64": ["baseline", "baseline+crc"],
}
CPUS = _CPUS.get(MACHINE, ["baseline"])  # as zig calls them, by the level that `cpu.c` reports


def file_names() -> list[str]:
    """The library of each level. The names change with the sources, so no stale build is loaded."""
    digest = zlib.crc32(b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))))
    return [f"core-{digest:08x}-{level}.so" for level in range(len(CPUS))]
