"""Whether a file that is being written should stay in the page cache.

Staying makes reading it back cheap. But where new pages are dear, as in a VM that gets its memory
on demand or a full container, they can be several times slower than the disk. So once the cache has
fallen behind, recycling its pages is tried, and kept if it pays for reading back from the disk.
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
    """Threads update it without a lock: a lost sample changes nothing."""

    _behind: float = 0  # CPU seconds
    _cached: _Pace = field(default_factory=_Pace)  # since it began to fall behind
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
