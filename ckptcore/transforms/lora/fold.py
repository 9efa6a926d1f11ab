"""The arithmetic of a merge, on weights that are named as the adapter names them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ckptcore.errors import SourceError, some
from ckptcore.formats.peft.keys import Adapter, without_wrappers
from ckptcore.formats.peft.settings import LoraSettings
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.compute import Product, Rescaled, can_compute, cast, weighted_sum
from ckptcore.tensors.cutting import narrow, transpose
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.views import reshape
from ckptcore.transforms.samples import differ

TOKENS = "token_adapter.trainable_tokens_delta"
_CONV1D = ("c_attn", "q_attn", "c_fc", "c_proj")  # GPT-2's modules, which store [in, out]


class UnmatchedName(SourceError):
    """The adapter names a weight that the base does not have under the spelling that was tried."""


class _Factors(NamedTuple):
    up: Node
    down: Node

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the product. A convolution's kernel dims are columns."""
        return self.up.shape[0], self.down.numel // self.down.shape[0]

    def product(self, flipped: bool) -> Node:
        (rows, columns), rank = self.shape, self.down.shape[0]
        left, right = reshape(self.up, (rows, rank)), reshape(self.down, (rank, columns))
        if flipped:
            return Product(F32, (columns, rows), transpose(right), transpose(left))
        return Product(F32, (rows, columns), left, right)


class Fold:
    """Folds one adapter into one base. `ties` maps each tied copy to the weight stored for it."""

    def __init__(
        self, base: Tensors, adapter: Adapter, settings: LoraSettings, ties: dict[str, str]
    ) -> None:
        self._base, self._adapter, self._settings, self._ties = base, adapter, settings, ties
        self._url = adapter.url
        self._qkv = next((t for n, t in base.items() if n.endswith(".c_attn.weight")), None)
        self._held: dict[str, list[str]] = {}
        for name in base:
            self._held.setdefault(name.rpartition(".")[0], []).append(name)

    def result(self, new: Collection[str]) -> dict[str, Node]:
        """The merged tensors. `new` are the adapter's weights that the base need not have."""
        tensors = dict(self._base) | dict(self._replacements(new))
        for module, parts in self._adapter.parts.items():
            if TOKENS in parts:
                tensors |= self._with_tokens(module, parts[TOKENS], tensors)
        for module, parts in self._adapter.parts.items():
            if parts.keys() != {TOKENS}:
                tensors |= self._with_factors(without_wrappers(module), parts, tensors)
        return tensors

    def _find(self, name: str, among: Collection[str]) -> str:
        """A base saved without its head lacks the outermost prefix, or else the adapter does."""
        for candidate in (name, name.partition(".")[2], f"model.{name}", f"transformer.{name}"):
            if candidate in among:
                return candidate
        raise UnmatchedName(
            f"The adapter {self._url} has {name}, which matches no weight of the base. "
            f"Its names are like {some(self._base, 2)}."
        )

    def _tied_to(self, name: str) -> list[str]:
        kept = self._ties.get(name, name)
        group = (kept, *(copy for copy in self._ties if self._ties[copy] == kept))
        return [each for each in group if each in self._base]

    def _replacements(self, new: Collection[str]) -> Iterator[tuple[str, Node]]:
        """Resized embeddings, trained biases and whole modules. A later one wins."""
        others = {
            k: node for k, node in self._adapter.others.items() if not self._is_stale(k, node)
        }
        for key, node in others.items():
            if key not in new and (key in self._adapter.wrapped or not self._is_copy(key)):
                tied = self._tied_to(self._find(key, self._base))
                yield from ((name, _like(self._base[name], node)) for name in tied)
        for key, node in (others | self._adapter.copies).items():
            name = key if key in new else self._find(key, self._base)
            yield name, _like(self._base.get(name, node), node)

    def _is_copy(self, key: str) -> bool:
        """PEFT trains a copy of each of `modules_to_save`, and that copy is tied to nothing."""
        modules = self._settings.modules_to_save or ()
        return any(f"{module}." in f"{key}." for module in modules)

    def _is_stale(self, key: str, node: Node) -> bool:
        """Whether a saved frozen weight would erase what an earlier adapter has merged into it."""
        if key not in self._adapter.wrapped or not key.endswith("weight"):
            return False
        weight = self._base[self._find(key, self._base)]
        is_merged = any(isinstance(each, Product) for each in weight.walk())
        return is_merged and weight.shape == node.shape and differ(key, weight, node)

    def _with_tokens(self, module: str, rows: Node, tensors: Tensors) -> dict[str, Node]:
        name, indices = self._find(f"{module}.weight", tensors), self._token_indices(module)
        weight = tensors[name]
        is_within = len(set(indices)) == len(indices) and all(
            0 <= i < weight.shape[0] for i in indices
        )
        if rows.shape != (len(indices), *weight.shape[1:]) or not is_within:
            raise SourceError(
                f"{self._url}: the trained tokens of {module} are {list(rows.shape)}, which does "
                f"not fit trainable_token_indices and a weight of {list(weight.shape)}."
            )
        return {each: _with_rows(tensors[each], rows, indices) for each in self._tied_to(name)}

    def _token_indices(self, module: str) -> list[int]:
        stated = self._settings.trainable_token_indices or []
        if isinstance(stated, list):
            return stated
        names = [n.removesuffix(".weight") for n in (module, *self._tied_to(f"{module}.weight"))]
        return next((stated[key] for name in names for key in stated if name.endswith(key)), [])

    def _with_factors(self, module: str, parts: Tensors, tensors: Tensors) -> dict[str, Node]:
        kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
        up, down = parts.get(f"{kind}_B"), parts.get(f"{kind}_A")
        if not (up and down) or min(len(up.shape), len(down.shape)) < 2:
            raise SourceError(f"{self._url}: {module} needs the matrices lora_A and lora_B.")
        if up.numel != up.shape[0] * down.shape[0]:
            raise SourceError(f"{self._url}: the factors of {module} have different ranks.")
        factors, holder = _Factors(up, down), self._find(module, self._held)
        name = f"{holder}.weight"
        if name not in tensors:
            return self._with_stacked(module, holder, factors, tensors)
        weight = self._checked(name, tensors[name], factors)
        flipped = kind == "lora_embedding" or self._is_flipped(name, weight, factors)
        is_parameter = any(name.endswith(end) for end in self._settings.target_parameters or ())
        target = f"{module}.weight" if is_parameter else module
        scale = self._settings.scale(target, down.shape[0], self._url)
        merged = weighted_sum(
            [(1, weight), (scale, reshape(factors.product(flipped), weight.shape))]
        )
        if lengths := parts.get("lora_magnitude_vector"):
            merged = self._rescaled(name, merged, lengths, flipped)
        if not (bias := parts.get("lora_B.bias")):
            return {name: merged}
        own = self._find(f"{holder}.bias", tensors)
        if tensors[own].shape != bias.shape:
            raise SourceError(f"{self._url}: the bias of {module} does not fit the base's.")
        return {name: merged, own: weighted_sum([(1, tensors[own]), (scale, bias)])}

    def _checked(self, name: str, weight: Node, factors: _Factors) -> Node:
        if not can_compute(weight):
            raise SourceError(
                f"Tensor {name} is quantized, and an adapter needs an unquantized base.",
                "Add --dequantize.",
            )
        rows = weight.shape[0] if weight.numel and weight.shape else 0
        if not rows or (rows, weight.numel // rows) not in (factors.shape, factors.shape[::-1]):
            raise SourceError(
                f"Tensor {name} is {list(weight.shape)}, which the adapter's "
                f"{list(factors.up.shape)} x {list(factors.down.shape)} does not fit."
            )
        return weight

    def _is_flipped(self, name: str, weight: Node, factors: _Factors) -> bool:
        """PEFT saves only the last layer's `fan_in_fan_out`, so the shapes come first."""
        if len(weight.shape) > 2 or len(set(weight.shape)) > 1:
            return weight.shape[0] != factors.shape[0]
        # The fused qkv has more outputs than inputs, so it shows the layout of this model.
        if (qkv := self._qkv) is None:
            return bool(self._settings.fan_in_fan_out)
        return name.split(".")[-2] in _CONV1D and qkv.shape[0] < qkv.shape[-1]

    def _rescaled(self, name: str, merged: Node, lengths: Node, flipped: bool) -> Node:
        """DoRA: the weights of each output get a trained length."""
        exact = cast(merged, F32)
        exact = transpose(exact) if flipped else exact
        if lengths.numel != (count := exact.shape[0]):
            raise SourceError(f"{self._url}: the magnitudes of {name} are not one per output.")
        rows = reshape(exact, (count, exact.numel // count))
        scaled: Node = Rescaled(F32, rows.shape, rows, reshape(lengths, (count,)))
        scaled = transpose(scaled) if flipped else reshape(scaled, merged.shape)
        return cast(weighted_sum([(1, scaled)]), merged.dtype)

    def _with_stacked(
        self, module: str, holder: str, factors: _Factors, tensors: Tensors
    ) -> dict[str, Node]:
        """`target_parameters`: the keys do not name the parameter, but the shapes show it."""
        name = self._stacked_for(holder, factors)
        weight = tensors[name]
        count, (outputs, inputs) = weight.shape[0], factors.shape
        if not can_compute(weight) or factors.down.shape[0] % count:
            raise SourceError(f"{self._url}: {name} needs a rank per expert, and no quantization.")
        rank, flipped = factors.down.shape[0] // count, self._is_stacked_flipped(holder, name)
        scale = self._settings.scale(module + name.removeprefix(holder), rank, self._url)
        ups = reshape(factors.up, (outputs, rank, count))
        deltas = (
            _Factors(narrow(ups, 2, expert, 1), narrow(factors.down, 0, expert * rank, rank))
            for expert in range(count)
        )
        shape = (1, *((inputs, outputs) if flipped else (outputs, inputs)))
        delta = concatenate([reshape(each.product(flipped), shape) for each in deltas])
        return {name: weighted_sum([(1, weight), (scale, delta)])}

    def _stacked_for(self, holder: str, factors: _Factors) -> str:
        shapes = {name: self._base[name].shape for name in self._held[holder]}
        names = [n for n, s in shapes.items() if s[1:] in (factors.shape, factors.shape[::-1])]
        targeted = tuple(self._settings.target_parameters or ())
        names = [name for name in names if name.endswith(targeted)] or names
        if len(names) != 1:
            raise SourceError(
                f"{self._url}: the factors of {holder} fit {some(names) or 'none of its weights'}, "
                "and not exactly one.",
                "Merge it with PEFT.",
            )
        return names[0]

    def _is_stacked_flipped(self, holder: str, name: str) -> bool:
        """The layout varies with model and release. For a square weight, its siblings show it."""
        for module, parts in self._adapter.parts.items():
            if without_wrappers(module).endswith(holder) and {"lora_A", "lora_B"} <= parts.keys():
                factors = _Factors(parts["lora_B"], parts["lora_A"])
                if len(set(factors.shape)) > 1:
                    return self._base[self._stacked_for(holder, factors)].shape[1:] != factors.shape
        raise SourceError(
            f"{self._url}: the experts of {name} are square, and nothing shows which way round "
            "their factors go.",
            "Merge it with PEFT.",
        )


def _like(old: Node, new: Node) -> Node:
    return cast(new, old.dtype) if can_compute(old) and can_compute(new) else new


def _with_rows(weight: Node, rows: Node, indices: list[int]) -> Node:
    pieces: list[Node] = []
    done = 0
    for index, row in sorted((index, row) for row, index in enumerate(indices)):
        pieces += narrow(weight, 0, done, index - done), _like(weight, narrow(rows, 0, row, 1))
        done = index + 1
    return concatenate([*pieces, narrow(weight, 0, done, weight.shape[0] - done)])
