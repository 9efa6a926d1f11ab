"""The streamed forward pass against `from_pretrained`."""

import json

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from ckptcore.engine.pool import WorkerPool
from ckptcore.evaluation.child import lazy
from ckptcore.evaluation.child.logits import Distribution, in_blocks
from ckptcore.evaluation.messages import CannotRun
from ckptcore.evaluation.runner import Runner
from ckptcore.evaluation.streamed import open_model
from ckptcore.job.options import Options
from ckptcore.transforms.context import Context
from tests.support import models
from tests.support.tensors import FIXTURES

FAMILIES = [name for name in models.SETTINGS if name not in ("vit", "whisper")]
QUICK = ("llama", "mixtral", "gpt_oss", "gemma3", "bert", "gpt2", "t5")
_SMALL = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
_ATTENDING = _SMALL | {"intermediate_size": 12, "num_attention_heads": 2}
_DECODER = _ATTENDING | {"num_key_value_heads": 1, "head_dim": 8}
_LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
_BART = {"vocab_size": 37, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
OTHER_CLASSES = {
    "MambaForCausalLM": _SMALL,
    "Qwen3NextForCausalLM": _DECODER | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 6},
    "Lfm2ForCausalLM": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "Llama4ForCausalLM": _DECODER | {"num_local_experts": 3, "intermediate_size_mlp": 10},
    "OPTForCausalLM": _SMALL | {"ffn_dim": 8, "num_attention_heads": 2, "word_embed_proj_dim": 8},
    "CohereForCausalLM": _ATTENDING,
    "BartForConditionalGeneration": _BART | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "MarianMTModel": _BART | {"pad_token_id": 0, "decoder_start_token_id": 0},
    "ModernBertForMaskedLM": _ATTENDING,
    "RobertaModel": _ATTENDING,
    "T5EncoderModel": models.SETTINGS["t5"],
    "BertForTokenClassification": _ATTENDING,
    "DebertaV2ForSequenceClassification": _ATTENDING,
    "Qwen3ForSequenceClassification": _DECODER | {"num_labels": 1},
}


class CountingRunner(Runner):
    def read(self, node, boxes):
        READS.append((node, sum(box.numel for box in boxes)))
        return super().read(node, boxes)


READS = []


def streamed(source, shape, ids=models.IDS, **options):
    READS.clear()
    model = open_model(str(source), Context(Options.parse(options).absolute()))
    indices = np.broadcast_to(np.arange(shape[-1]), shape)
    with WorkerPool() as pool:
        runner = CountingRunner(pool, "cpu", lambda progress: None)
        found = runner.call("pick_outputs", [model], ids.numpy(), indices, None, "float32")
    return torch.from_numpy(found.values).float(), model


def output_of(model, ids=models.IDS):
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **decoder)[0]


def assert_streams(source, want, ids=models.IDS, **options):
    found, _ = streamed(source, want.shape, ids, **options)
    torch.testing.assert_close(found, want, atol=1e-4, rtol=1e-4)


def assert_streams_as_it_loads(model, folder):
    model.save_pretrained(folder / "saved")
    want = output_of(type(model).from_pretrained(folder / "saved", experts_implementation="eager"))
    assert_streams(folder / "saved", want)
    assert_streams(models.step(folder / "step", model), want)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family(tmp_path, model_type):
    assert_streams_as_it_loads(models.tiny(model_type), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CLASSES)
def test_each_kind_of_class(tmp_path, name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**OTHER_CLASSES[name], architectures=[name]))
    for name, tensor in model.state_dict().items():
        if name not in (model._keys_to_ignore_on_save or ()):
            tensor.uniform_(-0.5, 0.5)
    assert_streams_as_it_loads(model, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "megatron-qwen3moe-ep2",
        "llama-meta-tp2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("megatron-llama-tp2-pp2", "titan-llama3", "titan-deepseek-v3")
        ),
    ],
)
def test_a_trainers_checkpoint_gives_the_trainers_logits(name):
    fixture = FIXTURES / name
    want = load_file(fixture / "expected-logits.safetensors")
    assets = {"assets": fixture} if (fixture / "config.json").exists() else {}
    assert_streams(fixture / "checkpoint", want["logits"], want["input_ids"], **assets)


def test_an_adapter_is_merged_without_rounding(tmp_path):
    models.tiny("llama").bfloat16().save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    assert_streams(tmp_path / "adapter", output_of(tuned), base=tmp_path / "base")


def test_a_quantized_export(convert, tmp_path, out):
    convert(models.step(tmp_path / "in", models.tiny("llama")), "--quantize", "fp8-channel")
    model, stored = models.tiny("llama"), load_file(out / "model.safetensors")
    scaled = {n: t.float() * stored.get(f"{n}_scale", 1) for n, t in stored.items()}
    model.load_state_dict({name: scaled[name] for name in model.state_dict()})
    assert_streams(out, output_of(model))


def test_only_routed_experts_and_the_needed_rows_are_read(tmp_path):
    model = models.tiny("mixtral", num_local_experts=16, num_experts_per_tok=2)
    _, opened = streamed(models.step(tmp_path / "in", model), (1, 1, 37), torch.tensor([[5]]))

    def share_read(name):
        node = opened.live[name]
        return sum(count for read, count in READS if read is node) / node.numel

    assert share_read("model.layers.1.mlp.experts.gate_up_proj") == 2 / 16
    assert share_read("model.embed_tokens.weight") == 1 / 37
    assert share_read("model.layers.1.self_attn.q_proj.weight") == share_read("lm_head.weight") == 1


def lazy_copy(tensor, sizes, role="weight"):
    def read(boxes):
        sizes.extend(box.numel for box in boxes)
        return torch.stack([tensor[box.slices] for box in boxes])

    return lazy.Lazy(tuple(tensor.shape), tensor.dtype, "cpu", lazy.Elements(read, role))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: torch.nn.functional.linear(x, w[1], x[0, 0]),
        lambda x, w: torch.addmm(x[0, 0], x[0], w[-1]),
        lambda x, w: x @ w[2].T.float(),
        lambda x, w: torch.bmm(x, w),
        lambda x, w: x @ w[1].view(2, -1, 24)[1].t(),
        lambda x, w: x @ w.transpose(1, 2)[0][:, 3:20],
    ],
)
@torch.inference_mode()
def test_a_matrix_is_read_in_blocks(monkeypatch, use):
    monkeypatch.setattr(lazy, "BLOCK", 100)
    torch.manual_seed(0)
    inputs, weights, sizes = torch.randn(3, 5, 24), torch.randn(3, 24, 24), []
    torch.testing.assert_close(use(inputs, lazy_copy(weights, sizes)), use(inputs, weights))
    assert len(sizes) > 1 and max(sizes) <= 100


@torch.inference_mode()
def test_soft_capped_logits_are_reduced_in_blocks_and_the_head_is_read_once(monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK", 400)
    torch.manual_seed(0)
    hidden, head, bias, sizes = torch.randn(2, 5, 8), torch.randn(99, 8), torch.randn(99), []

    def logits(weight):
        return (torch.nn.functional.linear(hidden, weight, bias).float() / 3).tanh() * 3

    ours, theirs, other = Distribution((2, 5)), Distribution((2, 5)), torch.randn(2, 5, 99).double()
    deferred = logits(lazy_copy(head, sizes, "head"))
    sizes.clear()
    for start, block in in_blocks(deferred):
        other_block = other[..., start : start + block.shape[-1]]
        ours.add(start, block, block - other_block)
        theirs.add(start, other_block)
    want = logits(head).double()
    kl = (want.softmax(-1) * (want.log_softmax(-1) - other.log_softmax(-1))).sum(-1)
    torch.testing.assert_close(ours.kl_from(theirs), kl, atol=1e-5, rtol=1e-5)
    assert torch.equal(ours.top_token, want.argmax(-1))
    assert max(sizes) <= 80 and sum(sizes) == head.numel()


@torch.inference_mode()
def test_a_class_that_edits_its_weights_is_not_run():
    with pytest.raises(CannotRun, match="in place"):
        lazy_copy(torch.ones(4, 4), []).div_(2)


def test_remote_code_is_never_run(cli, tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    stated = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": code}
    source = models.step(tmp_path / "in", models.tiny("llama"), **stated)
    (source / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    assert "OwnForCausalLM cannot be run" in cli("eval", source, code=4).err
    assert not (tmp_path / "ran").exists()
