"""Checks that quantized weights, their scales and the config agree, and finds the plain shapes.

Loaders do not check this. They would run such a model with other numbers than its codes stand for.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import SourceError, some
from ckptcore.quantization import conv1d, detect, registry
from ckptcore.quantization.scheme import Misfit, QuantizedWeight, Scheme, UnknownVariant
from ckptcore.storage.base import Entry
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Tensors

OWN_CONFIG = (
    "Give the quantized model's own config.json with --assets. If another one lies beside the "
    "checkpoint, add --prefer-assets."
)
DAMAGED = f"If a part of the checkpoint was lost, save or copy it again. Otherwise: {OWN_CONFIG}"


class Layout(NamedTuple):
    """What the scheme makes of each quantized weight. A weight of an unknown variant is left out.

    Attributes:
        shapes: The shape of the plain weight, by the name of the codes.
        misfits: What is wrong with a weight's tensors, by the name of the codes.
    """

    shapes: dict[str, Shape]
    misfits: dict[str, str]


def measure(tensors: Tensors, config: Config) -> Layout:
    layout = Layout({}, {})
    if not (scheme := registry.schemes().get(detect.method(config) or "")):
        return layout
    # One weight stands for all that are alike, since a scheme may have to read from the file.
    outcomes: dict[object, Shape | Misfit | None] = {}
    for name, others in detect.quantized(tensors).items():
        module = detect.plain_name(name).removesuffix(".weight")
        parts = {other[len(module) + 1 :]: tensors[other] for other in others}
        shapes = tuple((part, node.shape) for part, node in parts.items())
        if (alike := (skeleton(name), tensors[name].shape, shapes)) not in outcomes:
            outcomes[alike] = _measure(scheme, QuantizedWeight(name, tensors[name], parts), config)
        if isinstance(outcome := outcomes[alike], Misfit):
            layout.misfits[name] = str(outcome)
        elif outcome is not None:
            layout.shapes[name] = outcome
    return layout


def _measure(scheme: Scheme, weight: QuantizedWeight, config: Config) -> Shape | Misfit | None:
    try:
        return scheme.plain_shape(weight, detect.settings(config))
    except Misfit as misfit:
        return misfit
    except UnknownVariant:
        return None


def plain_shapes(tensors: Tensors, config: Config) -> tuple[dict[str, Shape], list[str]]:
    """The shapes as if the model were plain, and the packed weights whose shape is unknown."""
    shapes, packed = detect.plain_shapes(tensors)
    known = {detect.plain_name(n): shape for n, shape in measure(tensors, config).shapes.items()}
    known |= {n: shape[::-1] for n, shape in known.items() if conv1d.is_transposed(n, config)}
    return shapes | known, [name for name in packed if name not in known]


def check_quantization(
    config: Config, side_files: Mapping[str, Entry | bytes], tensors: Tensors, url: str
) -> None:
    """Refuse weights that would load as other numbers than they stand for."""
    config = detect.with_settings_file(config, side_files)
    method = detect.method(config)
    if method is None and side_files.keys().isdisjoint(detect.FILES):
        if marks := detect.marks(tensors):
            raise SourceError(
                f"{url} has quantized weights or their scales ({some(marks, 3)}), but config.json "
                f"has no {detect.KEY}, so they would load as plain numbers.",
                OWN_CONFIG,
            )
        return
    _refuse_other_method(config, method or "", tensors, url)
    _refuse_lost_scales(tensors, url)
    misfits = measure(tensors, config).misfits
    for name, reason in misfits.items():
        more = f" {len(misfits) - 1} more do not fit." if len(misfits) > 1 else ""
        raise SourceError(
            f"Tensor {name} in {url} is {list(tensors[name].shape)}, which does not fit {method} "
            f"as config.json gives it: {reason}.{more} The checkpoint is damaged, or the config "
            "is another model's.",
            DAMAGED,
        )


def _refuse_other_method(config: Config, method: str, tensors: Tensors, url: str) -> None:
    endings = detect.code_endings(method) or ("",)
    needs_floats = "fp8" in method and "expert_dtype" not in config
    if others := [
        name
        for name in detect.quantized(tensors)
        if not name.endswith(endings) or (needs_floats and not tensors[name].dtype.floating)
    ]:
        raise SourceError(
            f"config.json says that {url} is quantized with {method}, which {some(others, 3)} is "
            "not. The config is another model's.",
            OWN_CONFIG,
        )


def _refuse_lost_scales(tensors: Tensors, url: str) -> None:
    """Every matrix of codes has a part beside it, and has a scale if other layers' matrices do."""
    scaled = {
        name: any("scale" in part for part in parts)
        for name, parts in detect.quantized(tensors).items()
    }
    scaled_kinds = {skeleton(name) for name, has_scale in scaled.items() if has_scale}
    lost = [n for n, has_scale in scaled.items() if not has_scale and skeleton(n) in scaled_kinds]
    if names := dict.fromkeys(detect.lack_scales(tensors) + lost):
        raise SourceError(
            f"{some(names, 3)} in {url} is quantized, but its scale is missing.",
            "Save or copy the checkpoint again.",
        )
