"""`python -m tools.engines [FAMILY...]` has vLLM's loader load each family in each scheme.

It fills in the table of docs/quantization.md, and fails if any weight or scale was not loaded.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ckptcore
from ckptcore.models.family import model_types
from tests.support import models
from tests.support.quantized import wide

PYTHON = Path(sys.prefix, "engines/bin/python")
LOADER = Path(__file__).with_name("vllm_loader.py")
PAGE = Path(__file__).parents[2] / "docs" / "quantization.md"
SCHEMES = ("none", "fp8-block", "fp8-channel", "int4", "nvfp4", "mxfp4", "mxfp8")
# Keys that the releases have, and that vLLM needs.
RELEASED = {
    "glm4_moe": {"head_dim": 32},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 128,
        "route_norm": True,
        "qk_norm": True,
    },
}
# transformers 5 saves these experts with their last two dims exchanged, which vLLM cannot read.
KNOWN_TO_FAIL = ("qwen3_vl_moe",)
NEEDS_GPU = ("glm_moe_dsa",)  # vLLM cannot build its sparse attention on a CPU


def with_rotary_sections(config):
    """vLLM wants the sections of a multimodal rotary embedding to add up to the wider heads."""
    text = config.get("text_config", config)
    text |= {"norm_topk_prob": True} if text["model_type"] == "qwen3_vl_moe_text" else {}
    if "mrope_section" in (rotary := text.get("rope_parameters") or {}):
        pairs = int(text["head_dim"] * rotary.get("partial_rotary_factor", 1)) // 2
        rotary["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return config


def export_all(families, folder):
    for family in families:
        model = wide(family, **RELEASED.get(family, {}))
        config = with_rotary_sections(model.config.to_dict())
        if family == "gemma3":  # the version of its release, from which the tower gets its names
            config["transformers_version"] = "4.50.0"
        source = models.step(folder / family / "step", model, **config)
        for scheme in SCHEMES:
            job = {"source": source, "dest": folder / family / scheme}
            ckptcore.convert(job | ({} if scheme == "none" else {"quantize": scheme}))
            yield job["dest"]


def load_all(exports):
    """Yields each export's family and scheme, and what went wrong with it."""
    command = [PYTHON, "-P", LOADER, *exports]
    for line in subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines():
        if line.startswith(b'{"folder"'):
            found = json.loads(line)
            yield Path(found["folder"]).parts[-2:], found.get("error") or found["unloaded"]


def table(faults):
    """Families with the same outcomes share a row."""
    rows = {}
    for family in dict.fromkeys(family for family, _ in faults):
        cells = " | ".join("fails" if faults[family, s] else "loads" for s in SCHEMES)
        rows.setdefault(cells, []).append(family)
    lines = [f"| {', '.join(families)} | {cells} |" for cells, families in rows.items()]
    return "\n".join([f"| Families | {' | '.join(SCHEMES)} |", "|---" * 8 + "|", *lines, ""])


if __name__ == "__main__":
    known = [name for name in models.SETTINGS if name in model_types() and name not in NEEDS_GPU]
    with tempfile.TemporaryDirectory() as scratch:
        faults = dict(load_all(list(export_all(sys.argv[1:] or known, Path(scratch)))))
    if not sys.argv[1:]:
        block = r"(?<=<!-- engines -->\n).*?(?=<!-- end -->)"
        PAGE.write_text(re.sub(block, table(faults), PAGE.read_text(), flags=re.DOTALL))
    for (family, scheme), fault in faults.items():
        if fault:
            print(f"== {family}, {scheme}: {fault}")
    sys.exit(any(fault for (family, _), fault in faults.items() if family not in KNOWN_TO_FAIL))
