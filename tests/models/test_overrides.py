"""--set, and the validity of a config."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, GenerationConfig

from tests.support import models


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.step(tmp_path_factory.mktemp("llama"), models.tiny("llama"))


def read(config, path):
    return (
        config.rope_parameters["rope_theta"]
        if "rope" in path
        else getattr(config, path.lstrip("+"))
    )


@pytest.mark.parametrize(
    ("key", "text", "want"),
    [
        *(("use_cache", text, False) for text in ("no", "FALSE", "False", "off", "0")),
        *(("rope_theta", text, 1e6) for text in ("1,000,000", "1_000_000", "1e6", "1000000")),
        ("rope_parameters.rope_theta", "5e5", 5e5),
        ("rms_norm_eps", "1e-5", 1e-5),
        ("rms_norm_eps", "1", 1.0),
        ("max_position_embeddings", "131,072", 131072),
        ("max_position_embeddings", "1e5", 100000),
        ("eos_token_id", "[2, 3]", [2, 3]),
        ("pad_token_id", "None", None),
        ("hidden_act", "gelu", "gelu"),
        ("hidden_act", '"relu"', "relu"),
        ("dtype", "bf16", torch.bfloat16),
        ("+note", "two words", "two words"),
    ],
)
def test_values_are_read_as_people_type_them(convert, source, out, key, text, want):
    convert(source, "--set", f"{key}={text}")
    got = read(AutoConfig.from_pretrained(out), key)
    assert (got, type(got)) == (want, type(want))


def test_a_job_files_values(convert, source, tmp_path, out):
    lines = (
        "use_cache: no",
        "rope_theta: 1,000,000",
        "rope_scaling: {rope_type: linear, factor: 2.0}",
    )
    (tmp_path / "job.yaml").write_text("set:\n" + "".join(f"  {line}\n" for line in lines))
    convert(source, "--config", tmp_path / "job.yaml")
    config = AutoConfig.from_pretrained(out)
    assert config.use_cache is False
    assert config.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("use_cache", "KEY=VALUE"),
        ("use_cache=maybe", "true or false"),
        ("rms_norm_eps=0,00001", "a number"),
        ("hidden_size=4.5", "a whole number"),
        ("eos_token_id=128,001", "a list"),
        ("rope_thetha=1e6", "Did you mean rope_theta?"),
        ("rope_parameters.rope_thetha=1e6", "Did you mean rope_theta?"),
        ("text_config.vocab_size=3", "no key text_config"),
        ("generation_config.temprature=0.5", "Did you mean temperature?"),
        ("generation_config.do_sample=ture", "true or false"),
        ("generation_config.eos_token_id=99", "outside the vocabulary"),
        ("generation_config.num_return_sequences=3", "do_sample"),
        ("dtype=brain", "bfloat16"),
    ],
)
def test_what_cannot_be_read_is_refused(convert, source, setting, words):
    assert words in convert(source, "--set", setting, code=2).err


def test_the_generation_config_is_edited_and_keeps_the_end_token(convert, source, out):
    settings = ("do_sample=yes", "temperature=0.6")
    convert(source, *(f"--set=generation_config.{setting}" for setting in settings))
    generation = GenerationConfig.from_pretrained(out)
    assert (generation.do_sample, generation.temperature, generation.eos_token_id) == (True, 0.6, 2)
    assert "generation_config" not in json.loads((out / "config.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "stated", "words"),
    [
        ("llama", {"rms_norm_eps": "1e-05"}, "takes only a number"),
        ("llama", {"hidden_act": "swiglu"}, "no activation"),
        ("llama", {"pad_token_id": 37}, "only 37 tokens"),
        ("llama", {"eos_token_id": [2, 50]}, "only 37 tokens"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"rope_type": "ntk"}}, "no rotary type"),
        ("mixtral", {"num_experts_per_tok": 4}, "only 3 experts"),
        ("flex_olmo", {"num_experts_per_tok": 4}, "only 3 experts"),
        ("deepseek_v3", {"n_group": 2}, "does not divide"),
    ],
)
def test_a_config_that_cannot_run_is_refused(convert, tmp_path, model_type, stated, words):
    source = models.step(tmp_path / "in", model := models.tiny(model_type), **stated)
    assert words in convert(source, code=3).err
    model.save_pretrained(tmp_path / "flat")
    shutil.copy(source / "config.json", tmp_path / "flat")
    assert convert(tmp_path / "flat", "--select", "all", "--json").json["loads"] is False


def test_new_rotary_settings_keep_the_base(convert, tmp_path, out):
    rotary = {"rope_type": "default", "rope_theta": 1e6}
    source = models.step(tmp_path / "in", models.tiny("llama", rope_parameters=rotary))
    convert(source, "--set", 'rope_parameters={"rope_type": "linear", "factor": 2.0}')
    want = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    assert AutoConfig.from_pretrained(out).rope_parameters == want


def test_a_key_that_no_layer_reads_is_refused(convert, tmp_path):
    source = models.step(tmp_path / "in", models.tiny("gemma3_text"))
    assert "no key" in convert(source, "--set", "rope_parameters.rope_theta=5", code=2).err
