"""Says which layers of a model are of one kind, such as those with experts."""

from collections.abc import Mapping

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.errors import SourceError
from ckptcore.models.data import Data, Several
from ckptcore.models.sizes import Sizes


class LayerKind(Data):
    """Without any field, a kind has every layer.

    Attributes:
        other_than: The kind has exactly the layers that this other kind lacks.
        when: The kind has no layer if this size is 0.
        key: Keys of the config with a word or a letter per layer. The first that is there decides.
        values: The words and letters that stand for this kind.
        first: Without such a key, the layers before this size are not of the kind.
        every: Without such a key, only the last of each so many layers is of the kind.
        after: The count of `every` begins after so many layers, which are all of the kind.
        except_listed: A key of the config that lists the layers which are not of the kind.
    """

    other_than: str | None = None
    when: str | None = None
    key: Several = ()
    values: Several = ()
    first: str | None = None
    every: str | None = None
    after: str | None = None
    except_listed: str | None = None


def find_layers(
    name: str, kinds: Mapping[str, LayerKind], sizes: Sizes, config: Config, defaults: Config
) -> set[int]:
    kind, layers = kinds[name], range(sizes["layers"])
    if kind.other_than:
        return set(layers) - find_layers(kind.other_than, kinds, sizes, config, defaults)
    if kind.when and not sizes.get(kind.when):
        return set()
    given = [(key, lookup(config, key)) for key in kind.key]
    for key, marks in (*given, *((key, defaults.get(key)) for key in kind.key)):
        if isinstance(marks, list | str):
            return {
                layer for layer, mark in zip(layers, marks, strict=False) if mark in kind.values
            }
        if marks is not None:
            raise SourceError(f"config.json must give {key} as a list, not {marks!r}.")
    return _count_off(kind, sizes) - _listed(kind.except_listed, config)


def _count_off(kind: LayerKind, sizes: Sizes) -> set[int]:
    first, after = (sizes[size] if size else 0 for size in (kind.first, kind.after))
    if not (every := sizes[kind.every] if kind.every else 1):
        return set()
    return {i for i in range(first, sizes["layers"]) if max(i + 1 - after, 0) % every == 0}


def _listed(key: str | None, config: Config) -> set[int]:
    listed = (lookup(config, key) if key else None) or []
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise SourceError(f"config.json must give {key} as a list of layers, not {listed!r}.")
    return set(listed)
