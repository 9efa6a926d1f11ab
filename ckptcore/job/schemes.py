"""The registry of quantization schemes: one line for each scheme's module in `quantization/`.

The registry lies here so that a job can be validated without importing any scheme.
"""

from typing import TYPE_CHECKING, Literal

# Each module, with the values of `--quantize` that write its scheme.
SCHEMES: dict[str, tuple[str, ...]] = {
    "fp8": ("fp8-block",),
    "compressed_tensors": ("fp8-channel", "int4", "nvfp4", "mxfp4", "mxfp8"),
    "mxfp4": ("mxfp4-experts",),
    "gptq": (),
    "awq": (),
    "bitsandbytes": (),
    "modelopt": (),
}
RECIPES = {recipe: module for module, recipes in SCHEMES.items() for recipe in recipes}
LIKE_BASE = "like-base"

if TYPE_CHECKING:
    RecipeName = str
else:
    RecipeName = Literal[(*RECIPES, LIKE_BASE)]
