"""The level `model`: transformers loads the export and runs it."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ckptcore.errors import CkptError, OptionError, VerificationError, some
from ckptcore.storage import read_bytes

# Of the largest logit. A reference in 16 bits has about two digits; a wrong layout has none.
_TOLERANCE = {"exact": 1e-4, "16 bits": 5e-2, "8 bits": 0.25}


def run_model(folder: str, reference_url: str | None) -> str:
    """Raise unless the model loads whole and its output is sound. Returns what was shown."""
    reference = _reference(reference_url) if reference_url else None
    try:
        model = _load(Path(folder))
        if model.main_input_name != "input_ids":
            return "transformers loads every weight (the model takes no text, so it was not run)"
        count = model.get_input_embeddings().weight.shape[0]
        ids = reference["input_ids"] if reference else torch.arange(8).unsqueeze(0) % count
        extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        with torch.no_grad():
            logits = model(input_ids=ids, **extra)[0]
    except CkptError:
        raise
    except Exception as error:
        raise VerificationError(f"transformers cannot run the export: {error}") from error
    if not logits.isfinite().all():
        raise VerificationError("The exported model's logits are not finite.")
    if reference is None:
        return "transformers loads every weight, and the logits are finite"
    return _compare(logits, reference["logits"], Path(folder))


def _reference(url: str) -> dict[str, torch.Tensor]:
    try:
        tensors = safetensors.torch.load(read_bytes(url) or b"")
        return {name: tensors[name] for name in ("input_ids", "logits")}
    except (KeyError, safetensors.SafetensorError) as error:
        raise OptionError(f"{url} must be a safetensors file of input_ids and logits.") from error


def _load(folder: Path) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise OptionError(
            "--verify model needs transformers.", "Install the `hf` extra."
        ) from error
    if not (folder / "config.json").exists():
        raise OptionError("--verify model needs a config.json.", "Pass --assets.")
    names = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    kind: Any = getattr(transformers, names[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        kind = transformers.AutoModelForCausalLM
    model, info = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if info["missing_keys"]:
        raise VerificationError(
            f"transformers finds no weights for {some(sorted(info['missing_keys']))}, and would "
            "make them random."
        )
    if info["unexpected_keys"]:  # without those that the class expects to ignore
        raise VerificationError(
            f"transformers has no place for {some(sorted(info['unexpected_keys']))}, and would "
            "load the model without them."
        )
    return model.eval()


def _compare(logits: torch.Tensor, wanted: torch.Tensor, folder: Path) -> str:
    if logits.shape != wanted.shape:
        raise VerificationError(f"The logits are {list(logits.shape)}, not {list(wanted.shape)}.")
    config = json.loads((folder / "config.json").read_bytes())
    exact = config.get("dtype") == "float32" and wanted.element_size() >= 4
    kind = "8 bits" if config.get("quantization_config") else "exact" if exact else "16 bits"
    allowed = _TOLERANCE[kind] * max(1.0, wanted.abs().max().item())
    gap = (logits - wanted.float()).abs().max().item()
    if not gap <= allowed:
        raise VerificationError(
            f"The logits are {gap:.2g} off the reference; {allowed:.2g} may be."
        )
    return f"transformers loads every weight, and the logits are within {gap:.1g} of the reference"
