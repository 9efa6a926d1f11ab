"""Which tensors must not hold NaN or Inf, and the refusal of an export in which they do.

`Search` looks at every tensor while a file is written. `find_faults` then drops the
tensors whose elements are no weights, which only the names of the whole export can tell.
"""

import re
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from ckptcore.containers.manifest import Manifest
from ckptcore.engine.slabs import Span
from ckptcore.native.library import call
from ckptcore.tensors import floats
from ckptcore.tensors.dtypes import BY_NAME, E8M0, F32, F64, U8, DType
from ckptcore.tensors.scratch import Array

_RUN = struct.Struct("5q")

# The last part of a name whose tensor may hold infinity. NaN is a fault in these tensors too.
_INFINITE_BY_DESIGN = re.compile(
    r"(input|output)_(min|max)"  # transformers: the clipping bounds of Gemma 4's linear layers
    r"|(\w+_)?mask|masked_bias"  # additive attention masks
    r"|(min|max)_val(ue)?"  # quantization observers and metrics that have seen no data
    r"|(\w+_)?vblora_logits"  # PEFT: the logits that are outside the top k
)
# Scales of one byte that are stored as integers, in which 255 stands for NaN.
_EXPONENTS = re.compile(r"\w+_proj_scales|weight_scale(_inv)?")
_COMPLEX_PARTS = {"complex64": F32, "complex128": F64}

# Megatron's distributed optimizer pads its buckets with memory that it never initializes.
_PADDED_BUCKET = re.compile(r"optimizer\.distributed\..*\.bucket_idx_[0-9]+\.")

_WRAPPER = re.compile(r"^(app|state)\.")
_WEIGHT = re.compile(r"(.*[._])?(weight|bias)")
_SCALE = re.compile(r"(?!.*(loss_?scale|scaler)).*scales?(_inv)?")
_MODEL = re.compile(r"model|module|net|(model_)?state_dict|model_state|(\w+_)?(ema|swa)(_\w+)?")
_OPTIMIZER = re.compile(r"opt|optim\w*|\w+_optimizer")
_OPTIMIZER_SETTING = re.compile(r"\.(param_groups|\w*scaler|\w*loss_scale)(\.|$)")
_SCORE = re.compile(r"(.*[._])?(best([._].*)?|loss)")


class Search:
    """Collects the names of the tensors that hold NaN, or an infinity that is not by design."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def look_at(self, data: Array, spans: Sequence[Span]) -> None:
        """Look at the tensors in a slab. Any thread may call this."""
        runs = b"".join(
            [_RUN.pack(at, size, *_test_of(name, dtype)) for name, dtype, at, size in spans]
        )
        found = np.empty(len(spans), np.uint8)
        if not call("find_not_finite", data, np.frombuffer(runs, np.uint8), found):
            return
        for name, stored, at, size in compress(spans, found):
            last = name.rpartition(".")[2]
            dtype = _number_type(last, BY_NAME[stored])
            assert dtype is not None
            bits = data[at : at + size].view(dtype.carrier)
            if not _INFINITE_BY_DESIGN.fullmatch(last) or floats.has_nan(bits, dtype):
                self.names.add(name)


@lru_cache(4096)
def _test_of(name: str, stored: str) -> tuple[int, int, int]:
    """The width, mask and bad bits of a `Run` in `native/core.h`. The width 0 finds nothing."""
    dtype = _number_type(name.rpartition(".")[2], BY_NAME[stored])
    return (dtype.size, *floats.NOT_FINITE[dtype.name]) if dtype else (0, 0, 0)


def _number_type(last: str, dtype: DType) -> DType | None:
    """The floating type of a tensor's numbers, or None for integers and packed codes."""
    if dtype.floating:
        return dtype
    if dtype is U8 and _EXPONENTS.fullmatch(last):
        return E8M0
    return _COMPLEX_PARTS.get(dtype.name)


def find_faults(not_finite: Collection[str], export: Manifest) -> list[str]:
    """Keep those of the `not_finite` tensors that are weights, scales or an optimizer's moments."""
    if not not_finite:
        return []
    pieces = (piece for record in export["files"].values() for piece in record["tensors"])
    dims = {piece.name: len(piece.shape) for piece in pieces}
    nesting = _Nesting.of(dims, export["job"]["select"])
    return sorted(
        name
        for name in set(not_finite)
        if not _is_packed(name, dims)
        and not _PADDED_BUCKET.search(name)
        and not nesting.is_bookkeeping(name, dims[name])
    )


def _is_packed(name: str, dims: Mapping[str, int]) -> bool:
    """Whether a floating tensor only stores the 4-bit codes of bitsandbytes or HQQ."""
    states = (f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return name.endswith(".W_q") or any(state in dims for state in states)


class _Nesting(NamedTuple):
    """What the first parts of an export's names say about the export.

    Attributes:
        models: The first parts under which a model's tensors lie.
        is_training_state: Whether the export holds a trainer's own values beside its models.
    """

    models: set[str]
    is_training_state: bool

    @staticmethod
    def of(names: Iterable[str], selection: str) -> "_Nesting":
        roots = {name: _root(name) for name in names}
        with_weights = {root for name, root in roots.items() if _WEIGHT.fullmatch(name)}
        named = set(filter(_MODEL.fullmatch, roots.values()))
        has_optimizer = any(map(_OPTIMIZER.fullmatch, roots.values()))
        is_nested = has_optimizer or (bool(named) and with_weights <= named)
        return _Nesting(named | with_weights, selection == "all" and is_nested)

    def is_bookkeeping(self, name: str, dims: int) -> bool:
        """Whether a tensor is a trainer's own value, such as its best loss."""
        root = _root(name)
        if dims > 1 and not (self.is_training_state and self.models):  # it may be the model
            return False
        if _OPTIMIZER.fullmatch(root):
            return bool(_OPTIMIZER_SETTING.search(name))
        if root in self.models or _SCALE.fullmatch(name):
            return False
        return self.is_training_state or bool(_SCORE.fullmatch(name))


def _root(name: str) -> str:
    return _WRAPPER.sub("", name).partition(".")[0]
