"""Decides whether a file that is being written should stay in the page cache.

A cached file is cheap to read back. But new cache pages can be several times slower than the disk,
as in a full container or in a VM that gets its memory on demand. So once cached writes have fallen
behind, writes that recycle their pages are tried. Recycling stays on if it gains more than reading
back from the disk costs.
"""

from dataclasses import dataclass, field

from ckptcore.util.sizes import MiB

_CACHE_RATE = 1e9  # bytes per CPU second; with pages at hand, the cache takes several times this
_PATIENCE_SECONDS = 1.0
_TRIAL = 128 * MiB  # more than a sink leaves unflushed, so that the disk's speed shows


@dataclass
class _Pace:
    size: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.size / max(self.seconds, 1e-9)


@dataclass
class Paging:
    """The measured speed of both ways to write. It has no lock, since a lost sample is harmless."""

    _behind: float = 0  # CPU seconds
    _cached: _Pace = field(default_factory=_Pace)  # since cached writes began to fall behind
    _recycled: _Pace = field(default_factory=_Pace)

    def recycles(self) -> bool:
        pays = self._recycled.size < _TRIAL or self._recycled.rate > 2 * self._cached.rate
        return self._behind > _PATIENCE_SECONDS and pays

    def note(self, recycled: bool, size: int, seconds: float, cpu_seconds: float) -> None:
        """Learn from one write."""
        if not recycled:
            self._behind = max(0, self._behind + cpu_seconds - size / _CACHE_RATE)
            self._cached = self._cached if self._behind else _Pace()
        pace = self._recycled if recycled else self._cached
        pace.size += size
        pace.seconds += seconds
