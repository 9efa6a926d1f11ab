"""Meta's and Accessory's shards, torchtitan's names, and the way back."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import training
from tests.support.tensors import FIXTURES, assert_same, digests, exported, save_dcp

META, DIFFS = FIXTURES / "llama-meta-tp2", FIXTURES / "accessory-diff-tp4"
SIZES = {"vocab_size": 40, "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
TITAN_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
TITAN_ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
    "model.": "",
}


def meta_names(state, reorder=True):
    result = {}
    for name, tensor in state.items():
        if reorder and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.view(-1, 2, 4, 64).transpose(1, 2).reshape(tensor.shape)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        result[name] = tensor
    return result


def cut(state, ranks, embedding_dim):
    def piece(name, tensor, rank):
        dim = embedding_dim if "tok_" in name else int(".wo." in name or ".w2." in name)
        return tensor if tensor.ndim == 1 else tensor.chunk(ranks, dim)[rank].clone()

    return [{name: piece(name, t, rank) for name, t in state.items()} for rank in range(ranks)]


def neighbour_paired_logits(w, ids, frequencies):
    """Meta's forward pass, in which rows 2i and 2i + 1 of a head rotate together."""
    angles = torch.outer(torch.arange(ids.shape[1]).float(), frequencies)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (64,), w[f"{name}.weight"], 1e-6)

    def heads(x, name, rotate):
        x = (x @ w[f"{name}.weight"].T).unflatten(-1, (-1, 8)).transpose(1, 2)
        turned = torch.view_as_complex(x.unflatten(-1, (4, 2)).contiguous()) * torch.exp(
            1j * angles
        )
        return torch.view_as_real(turned).flatten(-2) if rotate else x

    x = w["tok_embeddings.weight"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (heads(h, f"{layer}.attention.w{n}", n != "v") for n in "qkv")
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        x = x + mixed.transpose(1, 2).flatten(2) @ w[f"{layer}.attention.wo.weight"].T
        h = norm(x, f"{layer}.ffn_norm")
        gate, down, up = (w[f"{layer}.feed_forward.w{n}.weight"].T for n in (1, 2, 3))
        x = x + (torch.nn.functional.silu(h @ gate) * (h @ up)) @ down
    return norm(x, "norm") @ w["output.weight"].T


@pytest.mark.parametrize("newer", [False, True])
def test_torchtitan_gives_the_logits_of_a_neighbour_paired_forward(convert, tmp_path, out, newer):
    model = training.llama(**SIZES, rope_parameters=dict(TITAN_ROPE), max_position_embeddings=2**17)
    model.config.save_pretrained(tmp_path / "assets")
    state = meta_names(model.state_dict(), reorder=False)
    want = neighbour_paired_logits(state, training.IDS, model.model.rotary_emb.inv_freq)
    if newer:
        state = {n.replace("output", "lm_head"): t for n, t in state.items()}
        state = {
            n if ".wo" in n else n.replace("attention.w", "attention.qkv_linear.w"): t
            for n, t in state.items()
        }
    source = save_dcp({**state, "train_state": {"step": torch.tensor(1)}}, tmp_path / "in")
    assert "--assets" in convert(source, code=2).err
    convert(source, "--assets", tmp_path / "assets")
    got = AutoModelForCausalLM.from_pretrained(out)(training.IDS).logits
    assert (got - want).abs().max() < 1e-4
    # The control: these are the same weights, renamed but not reordered.
    assert (model(training.IDS).logits - want).abs().max() > 0.5
    convert(source, "--select", "all", dest=tmp_path / "all")
    assert_same(exported(tmp_path / "all"), {**state, "train_state.step": torch.tensor(1)})


def test_a_key_that_the_mapping_lacks_is_an_error(convert, tmp_path):
    model = training.llama(**SIZES)
    source = save_dcp(
        meta_names(model.state_dict()) | {"adapter.gate": torch.ones(1)}, tmp_path / "in"
    )
    model.config.save_pretrained(source)
    assert "adapter.gate" in convert(source, code=3).err
    convert(source, "--exclude", "adapter.*")


@pytest.mark.parametrize(
    "name", ["llama-meta-tp2", "accessory-consolidated-tp2", "accessory-diff-tp4"]
)
def test_fixtures(convert, out, name):
    fixture = FIXTURES / name
    about = json.loads((fixture / "about.json").read_text())
    source, *diffs = (fixture / path for path in about.get("load_order", ["checkpoint"]))
    convert(source, *(f"--diff={diff}" for diff in diffs), "--verify", "model")
    assert_same(exported(out), load_file(fixture / "expected-hf.safetensors"))
    want = about["expected_values"]["hf_config"]
    want |= {"max_position_embeddings": 64} if "consolidated" in name else {}  # its max_seq_len
    assert want.items() <= json.loads((out / "config.json").read_text()).items()


def test_a_diff_applies_to_a_hugging_face_base_and_under_stored_names(convert, tmp_path, out):
    base, diff = DIFFS / "checkpoint" / "base", ("--diff", DIFFS / "checkpoint" / "diff")
    convert(base, dest=tmp_path / "hf")
    convert(tmp_path / "hf", *diff)
    assert_same(exported(out), load_file(DIFFS / "expected-hf.safetensors"))
    convert(base, *diff, "--select", "all", dest=(out := tmp_path / "all"))
    want = load_file(DIFFS / "expected.safetensors")
    assert_same(exported(out), {name.removeprefix("llma."): t for name, t in want.items()})


def test_a_partial_consolidated_checkpoint_sets_its_keys(convert, tmp_path, out):
    (tmp_path / "part").mkdir()
    new = torch.arange(48.0 * 48).reshape(48, 48).bfloat16()
    for rank, piece in enumerate(new.chunk(4, 1)):
        state = {"llma.layers.0.attention.wo.weight": piece.clone()}
        torch.save({"model": state}, tmp_path / "part" / f"consolidated.0{rank}-of-04.model.pth")
    convert(META / "checkpoint", "--diff", tmp_path / "part")
    want = load_file(META / "expected-hf.safetensors")
    assert_same(exported(out), want | {"model.layers.0.self_attn.o_proj.weight": new})


def test_a_diff_as_the_source_asks_for_its_base(convert):
    assert "base" in convert(DIFFS / "checkpoint" / "diff", code=2).err


@pytest.mark.parametrize("rank", ["00", "01"])
def test_a_lost_shard(convert, tmp_path, rank):
    source = shutil.copytree(META / "checkpoint", tmp_path / "in")
    (source / f"consolidated.{rank}.pth").unlink()
    assert f"consolidated.{rank}.pth" in convert(source, code=3).err


def test_llama_3(convert, tmp_path, out):
    model, source = training.llama(**SIZES), tmp_path / "in"
    source.mkdir()
    for rank, shard in enumerate(cut(meta_names(model.state_dict()), 2, embedding_dim=0)):
        torch.save(shard, source / f"consolidated.0{rank}.pth")
    params = {"dim": 64, "n_layers": 2, "n_heads": 8, "n_kv_heads": 4, "rope_theta": 5e5}
    (source / "params.json").write_text(json.dumps(params | {"use_scaled_rope": True}))
    convert(source, "--verify", "model")
    assert_same(exported(out), model.state_dict())
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_scaling"]["factor"], config["max_position_embeddings"]) == (8, 131072)


@pytest.mark.parametrize("tied", [False, True])
def test_to_meta_tp2_to_tp4_and_back_is_the_identity(convert, tmp_path, out, tied):
    model = training.llama(**SIZES, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "1")
    for before, ranks in ((1, 2), (2, 4)):
        dest = tmp_path / str(ranks)
        convert(
            tmp_path / str(before),
            "--to",
            "meta",
            "--ranks",
            ranks,
            "--verify",
            "source",
            dest=dest,
        )
        for rank, want in enumerate(cut(meta_names(model.state_dict()), ranks, embedding_dim=1)):
            path = dest / f"consolidated.0{rank}.pth"
            assert_same(torch.load(path, mmap=True), want)
            assert all(t.data_ptr() % 64 == 0 for t in torch.load(path, mmap=True).values())
            assert zipfile.ZipFile(path).testzip() is None
    params = json.loads((dest / "params.json").read_text())
    size = int(params.get("ffn_dim_multiplier", 1) * int(8 * 64 / 3))
    assert -(-size // params["multiple_of"]) * params["multiple_of"] == 20
    convert(dest)
    convert(tmp_path / "1", dest=tmp_path / "direct")
    assert_same(exported(out), exported(tmp_path / "1"))
    assert digests(out, "[cm][oo]*") == digests(tmp_path / "direct", "[cm][oo]*")


def test_a_size_that_does_not_divide_the_heads(convert):
    assert (
        "These sizes do: 1, 2, 4."
        in convert(META / "checkpoint", "--to", "meta", "--ranks", 3, code=2).err
    )


def test_exchanged_shards(convert, tmp_path):
    source = shutil.copytree(META / "checkpoint", tmp_path / "in")
    for old, new in (("00", "01"), ("01", "00")):
        shutil.copyfile(
            META / f"checkpoint/consolidated.{old}.pth", source / f"consolidated.{new}.pth"
        )
    assert "was saved as consolidated.01.pth" in convert(source, code=3).err


def test_narrow_heads_are_not_taken_for_a_lost_shard(convert, tmp_path, out):
    model = training.llama(**SIZES | {"hidden_size": 80, "head_dim": 8})
    model.config.save_pretrained(source := tmp_path / "in")
    state = {
        name: tensor.view(-1, 2, 4, 80).transpose(1, 2).reshape(tensor.shape)
        if ".wq." in name or ".wk." in name
        else tensor
        for name, tensor in meta_names(model.state_dict(), reorder=False).items()
    }
    torch.save(state, source / "consolidated.00.pth")
    convert(source)
    assert_same(exported(out), model.state_dict())


def test_a_window_in_params_json_is_held_against_the_config(convert, tmp_path, out):
    source = shutil.copytree(META / "checkpoint", tmp_path / "in")
    convert(source, dest=(assets := tmp_path / "assets"))
    params = json.loads((source / "params.json").read_text())
    (source / "params.json").write_text(json.dumps(params | {"sliding_window": 4}))
    config = json.loads((assets / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    for window, code in ((9, 3), (4, 0)):
        (assets / "config.json").write_text(json.dumps(config | {"sliding_window": window}))
        assert ("sliding_window" in convert(source, "--assets", assets, code=code).err) == bool(
            code
        )
    assert_same(exported(out), load_file(META / "expected-hf.safetensors"))
