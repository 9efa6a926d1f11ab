"""The jobs whose exports the releases left in `tests/fixtures/release-VERSION`.

With a release on the path, `python -m tests.release.stored` makes that release's folder again.
"""

import json
import shutil
from datetime import UTC, datetime

import fsspec

from tests.support.tensors import FIXTURES

SOURCES = FIXTURES / "release-0.1.0" / "sources"  # shared by all releases
_FIRST_JOBS = {
    "hf": {"source": "llama", "dtype": "bf16", "max_shard_size": "4kB"},
    "dcp": {"source": "llama", "to": "dcp", "ranks": 2},
    "meta": {"source": "llama", "to": "meta", "ranks": 2},
    "colossal": {"source": "llama", "to": "colossal", "ranks": 2},
    "fused": {"source": "mixtral"},
    "split": {"source": "mixtral", "split_experts": True, "exclude": ["*.experts.1.*"]},
    "renamed": {"source": "mixtral", "include": ["*.mlp.*"], "rename": [r"^model\.=net."]},
    "t5": {"source": "t5"},
}
JOBS = {
    "0.1.0": _FIRST_JOBS,
    "0.2.0": _FIRST_JOBS
    | {
        "live": {"source": "mixtral", "names": "live"},
        "megatron": {"source": "llama", "to": "megatron", "ranks": 2},
        "fp8": {"source": "llama", "dtype": "bf16", "quantize": "fp8-channel"},
        "edited": {
            "source": "llama",
            "dtype": "fp16",
            "keep_dtype": ["*norm*"],
            "set": ["max_position_embeddings=4096"],
        },
    },
}


def folder_of(release):
    return FIXTURES / f"release-{release}"


def job(release, name, dest):
    """A fingerprint covers the address and the date of each file, so both are fixed here."""
    memory, source = fsspec.filesystem("memory"), JOBS[release][name]["source"]
    for path in (SOURCES / source).iterdir():
        memory.pipe_file(url := f"/release/{source}/{path.name}", path.read_bytes())
        memory.store[url].created = memory.store[url].modified = datetime(2026, 1, 1, tzinfo=UTC)
    return JOBS[release][name] | {"source": f"memory://release/{source}", "dest": dest}


def _make_sources():
    import torch
    import transformers
    from safetensors.torch import save_file

    from tests.support.tensors import save_dcp

    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    t5 = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    models = {
        "llama": ("LlamaForCausalLM", sizes | {"tie_word_embeddings": True}),
        "mixtral": ("MixtralForCausalLM", sizes | {"num_local_experts": 2}),
        "t5": ("T5ForConditionalGeneration", t5),
    }
    torch.manual_seed(0)
    for name, (architecture, settings) in models.items():
        kind = getattr(transformers, architecture)
        model = kind(kind.config_class(architectures=[architecture], **settings))
        source = save_dcp({"model": model.state_dict(), "step": 3}, SOURCES / name)
        model.config.save_pretrained(source)
        state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        save_file(state, SOURCES / f"{name}.safetensors")


def _write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


if __name__ == "__main__":
    import ckptcore
    from ckptcore.version import VERSION

    shutil.rmtree(folder := folder_of(VERSION), ignore_errors=True)
    if not SOURCES.exists():
        _make_sources()
    for name in JOBS[VERSION]:
        parsed = ckptcore.Job.parse(job(VERSION, name, folder / name))
        result = ckptcore.convert(parsed)
        options = parsed.model_dump(mode="json", exclude={"source", "dest"})  # defaults included
        _write_json(folder / "jobs" / f"{name}.json", options)
    keys = {"result": sorted(result.public()), "job": sorted(ckptcore.Job.model_fields)}
    _write_json(folder / "keys.json", keys)
