"""Inert stand-ins for a pickle's classes and objects. Nothing is imported and nothing is called."""

from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Record:
    """An object that was not built: what would have been called, and with what."""

    maker: "Global | Record"
    args: tuple[Any, ...] = ()
    state: Any = None
    called: bool = True  # `maker(*args)`, as against `maker.__new__(maker, *args)`
    items: list[Any] | None = None  # appended to it
    entries: dict[Any, Any] | None = None  # set on it
    keywords: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """The class's name without its module, which moves between library versions."""
        return self.maker.name if isinstance(self.maker, Global) else "object"

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes, whether the class has a `__dict__`, slots or both."""
        halves = self.state if isinstance(self.state, tuple) else (self.state,)
        return {k: v for half in halves if isinstance(half, dict) for k, v in half.items()}

    @property
    def contents(self) -> tuple[Any, ...]:
        return self.maker, self.args, self.state, self.items, self.entries, self.keywords

    def __repr__(self) -> str:
        return f"<unloaded {self.maker if isinstance(self.maker, Global) else 'object'}>"

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the value of {self!r} is needed, but its class is never run")


class DefaultDict(dict[Any, Any]):
    """A dict that remembers what would make its missing values."""

    def __init__(self, factory: Any = None) -> None:
        self.factory = factory


class Fields(tuple[Any, ...]):
    """The wanted attributes of an object, as a tuple that is known to be quick to hash."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Persistent:
    """A reference to something outside the pickle, such as a storage in torch's zip."""

    key: Any
