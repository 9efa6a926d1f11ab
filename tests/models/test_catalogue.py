"""Models without a family file: their names by the catalogue, and their check by transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptcore
from ckptcore.models import catalogue
from tests.support import models
from tests.support.tensors import assert_same, exported, load_dcp, save_dcp, save_hf

TYPES = ["gpt2", "t5", "bert", "whisper", "vit", "flex_olmo", "llava"]


@pytest.mark.parametrize("model_type", TYPES)
def test_published_and_live_names(convert, cli, tmp_path, out, model_type):
    model = models.tiny(model_type)
    source = save_dcp({"model": model.state_dict()}, tmp_path / "in")
    model.config.save_pretrained(source)
    result = convert(source, "--json", "--verify", "source").json
    assert (result["checked"], result["loads"], result["warnings"]) == ("transformers", True, [])
    assert_same(exported(out), models.saved(tmp_path / "saved", model))
    cli("diff", source, out)
    stored = ("--to", "dcp", "--names", "stored")
    is_told = "--names live" in convert(out, *stored, dest=tmp_path / "plain").out
    assert is_told == (load_dcp(tmp_path / "plain").keys() != model.state_dict().keys())
    convert(out, "--to", "dcp", "--ranks", 2, dest=tmp_path / "live")
    assert_same(load_dcp(tmp_path / "live"), model.state_dict())
    for origin in (out, source):
        fresh = models.tiny(model_type, seed=1)
        assert ckptcore.load_into(fresh.state_dict(), origin) == ([], [])
        assert_same(fresh.state_dict(), model.state_dict())


def as_on_the_hub(model_type, tensors):
    """With the spellings and buffers of the first releases."""
    if model_type == "gpt2":
        bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        return bare | {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    if model_type == "llava":
        return {
            n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in tensors.items()
        }
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, was in old.items():
        tensors = {name.replace(new, was): tensor for name, tensor in tensors.items()}
    return tensors | {"bert.embeddings.position_ids": torch.arange(16)[None]}


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "llava"])
def test_old_names_and_buffers_pass(convert, cli, tmp_path, out, model_type):
    model, source = models.tiny(model_type), tmp_path / "in"
    old = as_on_the_hub(model_type, models.saved(source, model))
    result = convert(save_hf(old, source), "--json").json
    assert (result["loads"], result["warnings"]) == (True, [])
    base = "transformer." if model_type == "gpt2" else ""
    assert_same(exported(out), {base + name: tensor for name, tensor in old.items()})
    convert(source, "--to", "dcp", "--names", "live", "--overwrite")
    assert_same(load_dcp(out), model.state_dict())
    cli("diff", source, out)
    fresh = models.tiny(model_type, seed=1)
    assert not ckptcore.load_into(fresh.state_dict(), source).missing_keys
    assert_same(fresh.state_dict(), model.state_dict())


def test_an_embedding_model_under_its_pretrainings_config(convert, tmp_path, out):
    body = models.tiny("bert", "BertModel")
    source = models.step(tmp_path / "in", body, architectures=["BertForMaskedLM"])
    assert "architectures is BertModel" in convert(source, "--verify", "model").out
    assert_same(exported(out), body.state_dict())
    body = models.tiny("llama", "LlamaModel")
    source = models.step(tmp_path / "in", body, architectures=["LlamaForCausalLM"])
    assert "lm_head.weight" in convert(source, "--overwrite", code=3).err


def test_load_into_passes_over_the_heads_of_other_classes(tmp_path):
    tensors = models.saved(tmp_path, models.tiny("bert", "BertForPreTraining"))
    save_hf(tensors, tmp_path, models.config_in(tmp_path) | {"architectures": ["BertForMaskedLM"]})
    result = ckptcore.load_into(models.tiny("bert").state_dict(), tmp_path)
    assert "cls.seq_relationship.weight" in result.unexpected_keys
    with pytest.raises(ckptcore.SourceError, match=r"Unexpected keys: .*cls\.predictions"):
        ckptcore.load_into(models.tiny("bert", "BertModel").state_dict(), tmp_path)


def test_a_t5_with_a_head_of_its_own(convert, tmp_path, out):
    """As Flan-T5 has, although transformers 5 ties every T5."""
    model = models.tiny("t5")
    state = model.state_dict() | {"lm_head.weight": torch.ones(37, 16)}
    for marks in ({"tie_word_embeddings": False}, {"scale_decoder_outputs": False}):
        convert(models.step(tmp_path / "in", model, state, **marks), "--overwrite")
        assert torch.equal(exported(out)["lm_head.weight"], state["lm_head.weight"])
        assert "encoder.embed_tokens.weight" not in exported(out)
    del state["lm_head.weight"]
    source = models.step(tmp_path / "in", model, state, tie_word_embeddings=False)
    assert "lm_head.weight" in convert(source, "--overwrite", code=3).err


def test_experts_that_were_published_transposed(convert, tmp_path, out):
    text = models.SETTINGS["qwen3_moe"] | {"head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    vision |= {"out_hidden_size": 48, "deepstack_visual_indexes": [], "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    tensors = models.saved(source := tmp_path / "in", model)
    save_hf({n: t.mT if ".experts." in n else t for n, t in tensors.items()}, source)
    convert(source, "--to", "dcp", "--names", "live")
    assert_same(load_dcp(out), type(model).from_pretrained(source).state_dict())


@pytest.mark.parametrize("name", ["Dinov2Model", "NomicBertModel"])
def test_rules_that_cut_and_join_give_transformers_own_tensors(tmp_path, out, name):
    """Uneven parts, and several live tensors in one published one."""
    from tools.catalogue import building

    kind = getattr(transformers, name)
    dino = {"use_swiglu_ffn": True, "num_hidden_layers": 3}  # its config names its last layer
    config = kind.config_class(**(dino if "Dino" in name else {}))
    for _, inner in building.sub_configs(config):
        for key, value in list(vars(inner).items()):
            if type(value) is int and key in SMALL:
                setattr(inner, key, min(value, SMALL[key]))
            elif isinstance(value, list) and key.endswith("_types"):
                setattr(inner, key, value[:3])
    model = kind(config)
    want = models.saved(tmp_path / "saved", model)
    source = models.step(tmp_path / "in", model, **models.config_in(tmp_path / "saved"))
    ckptcore.convert({"source": source, "dest": out, "verify": "source"})
    assert_same(exported(out), want)
    ckptcore.convert({"source": out, "dest": tmp_path / "live", "names": "live"})
    assert_same(load_file(tmp_path / "live" / "model.safetensors"), model.state_dict())


SMALL = dict.fromkeys(("hidden_size", "intermediate_size"), 32)
SMALL |= {"num_hidden_layers": 3, "head_dim": 8, "num_attention_heads": 4, "vocab_size": 40}


@pytest.mark.slow
def test_the_catalogue_is_what_its_script_makes_of_this_transformers():
    command = [sys.executable, "-m", "tools.catalogue", "mixtral", "t5", "vit"]
    made = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    heading, *sections = made.stdout.split("\n\n")
    assert len(sections) == 3, made.stderr
    assert all(part.strip() in catalogue.PATH.read_text() for part in (heading, *sections))


def test_converting_imports_neither_torch_nor_transformers(tmp_path, out):
    source = models.step(tmp_path / "in", models.tiny("bert"))
    code = (
        "import sys, ckptcore; job = dict(source=sys.argv[1], dest=sys.argv[2]);"
        "print(ckptcore.convert(job).checked, {'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, source, out], text=True)
    assert printed == "transformers set()\n"
