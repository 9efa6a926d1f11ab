"""A published model, through FSDP2, DCP and the flow on the embedded server."""

import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import ranks, training
from tests.support.servers import CKPTFLOW
from tests.support.tensors import assert_same, digests, exported, require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original():
    try:
        return snapshot_download(
            MODEL,
            allow_patterns=["*.json", "merges.txt", "model.safetensors"],
            ignore_patterns=["*/*"],
        )
    except OSError as error:
        require(None, f"needs to download {MODEL}: {error}")


def shard_and_save(rank, original, folder):
    model = training.sharded(AutoModelForCausalLM.from_pretrained(original))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])


def test_it_comes_back_identical_and_says_the_same(cli, original, tmp_path, out):
    ranks.run(shard_and_save, 3, original, tmp_path / "in")
    subprocess.run([CKPTFLOW, "convert", tmp_path / "in", out, "--assets", original], check=True)
    assert_same(exported(out), exported(original))
    assert answer(out) == answer(original) and "Paris" in answer(out)
    cli("convert", tmp_path / "in", tmp_path / "direct", "--direct", "--assets", original)
    assert digests(out, "*") == digests(tmp_path / "direct", "*")


def test_the_hub_as_source_and_assets(cli, original, tmp_path, out):
    cli("convert", f"hf://{MODEL}", out, "--direct", "--include", "model.layers.3.*")
    assert_same(exported(out), {n: t for n, t in exported(original).items() if ".layers.3." in n})
    cli(
        "convert",
        out / "model.safetensors",
        tmp_path / "again",
        "--direct",
        "--include",
        "*",
        "--assets",
        f"hf://{MODEL}",
    )
    assert (
        digests(tmp_path / "again", "tokenizer.json") == digests(original, "tokenizer.json") != {}
    )


def test_in_fp8_it_still_knows_the_answer(convert, original, out):
    result = convert(original, "--quantize", "fp8-channel", "--json").json
    assert result["quantization"]["tensors"] == 210
    assert "Paris" in answer(out)


def test_a_width_that_is_no_whole_number_of_blocks_is_refused(convert, original):
    refusal = convert(original, "--quantize", "fp8-block", code=2).err  # its width is 576
    assert "finds no weight" in refusal and "--quantize fp8-channel" in refusal
