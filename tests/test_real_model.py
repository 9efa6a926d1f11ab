"""A published model, through FSDP2, DCP and the flow on the embedded server."""

import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import ranks, training
from tests.support.learning import learn_sentence, loss_of
from tests.support.models import SMOLLM
from tests.support.servers import CKPTFLOW
from tests.support.tensors import assert_same, digests, exported

pytestmark = pytest.mark.slow


def shard_and_save(rank, smollm, folder):
    model = training.sharded(AutoModelForCausalLM.from_pretrained(smollm))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])


def test_it_comes_back_identical_and_says_the_same(cli, smollm, tmp_path, out):
    ranks.run(shard_and_save, 3, smollm, tmp_path / "in")
    subprocess.run([CKPTFLOW, "convert", tmp_path / "in", out, "--assets", smollm], check=True)
    assert_same(exported(out), exported(smollm))
    assert answer(out) == answer(smollm) and "Paris" in answer(out)
    cli("convert", tmp_path / "in", tmp_path / "direct", "--direct", "--assets", smollm)
    assert digests(out, "*") == digests(tmp_path / "direct", "*")


def test_the_hub_as_source_and_assets(cli, smollm, tmp_path, out):
    cli("convert", f"hf://{SMOLLM}", out, "--direct", "--include", "model.layers.3.*")
    assert_same(exported(out), {n: t for n, t in exported(smollm).items() if ".layers.3." in n})
    cli(
        "convert",
        out / "model.safetensors",
        tmp_path / "again",
        "--direct",
        "--include",
        "*",
        "--assets",
        f"hf://{SMOLLM}",
    )
    assert digests(tmp_path / "again", "tokenizer.json") == digests(smollm, "tokenizer.json") != {}


def test_in_fp8_it_still_knows_the_answer(convert, smollm, out):
    result = convert(smollm, "--quantize", "fp8-channel", "--json").json
    assert result["quantization"]["tensors"] == 210
    assert "Paris" in answer(out)


def test_a_width_that_is_no_whole_number_of_blocks_is_refused(convert, smollm):
    refusal = convert(smollm, "--quantize", "fp8-block", code=2).err  # its width is 576
    assert "finds no weight" in refusal and "--quantize fp8-channel" in refusal


@pytest.mark.parametrize("scheme", ["fp8-channel", "int4 --group-size 32"])
def test_a_real_lora_survives_in_its_bases_scheme(convert, smollm, tmp_path, out, scheme):
    convert(smollm, "--quantize", *scheme.split(), dest=(base := tmp_path / "base"))
    convert(base, "--dequantize", "--dtype", "fp32", dest=tmp_path / "plain")
    learn_sentence(tmp_path / "plain", tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", base, "--quantize", "like-base")
    assert loss_of(out) < 0.5 and loss_of(base) > 4
