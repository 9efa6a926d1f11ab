"""A small change to quantized weights is still there after they are quantized again."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import makers, models
from tests.support.quantized import in_fp8, wide
from tests.support.tensors import FIXTURES, assert_same, digests, exported, save_hf

SCHEMES = ["fp8-block", "fp8-channel", "int4 --group-size 32", "nvfp4", "mxfp4", "mxfp8"]
LIKE_BASE = ("--quantize", "like-base", "--json")
TUNED = ("gate_proj", "down_proj")


def settings_in(folder):
    return models.config_in(folder)["quantization_config"]


@pytest.fixture
def base_in(convert, tmp_path):
    def make(scheme, model=None):
        (model or wide("llama", intermediate_size=1024)).save_pretrained(tmp_path / "plain")
        convert(tmp_path / "plain", "--quantize", *scheme.split(), dest=tmp_path / "base")
        return tmp_path / "base"

    return make


@pytest.fixture
def in_fp32(convert, tmp_path):
    def read(folder):
        dest = tmp_path / f"{folder.name}-fp32"
        convert(folder, "--dequantize", "--dtype", "fp32", "--overwrite", dest=dest)
        return dest

    return read


def train_adapter(plain, folder, share):
    """An adapter whose change has `share` of its weights' norm. Returns the merged weights."""
    torch.manual_seed(0)
    options = LoraConfig(target_modules=list(TUNED), init_lora_weights=False)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(plain), options)
    for layer in (module for module in tuned.modules() if hasattr(module, "lora_B")):
        size = layer.get_delta_weight("default").norm() / layer.weight.norm()
        layer.lora_B["default"].weight.data *= share / size
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload().state_dict()


def share_kept(before, after, want):
    names = [name for name in before if name.split(".")[-2] in TUNED]
    got, meant = (
        torch.cat([(side[n].float() - before[n]).flatten() for n in names])
        for side in (after, want)
    )
    return (got @ meant / meant.square().sum()).item()


def small_share(scheme):
    return 0.005 if "8" in scheme else 0.02


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_merge_into_a_quantized_base(convert, base_in, in_fp32, tmp_path, out, scheme):
    plain = in_fp32(base := base_in(scheme))
    before, want = exported(plain), train_adapter(plain, tmp_path / "lora", small_share(scheme))
    said = convert(tmp_path / "lora", "--base", base, *LIKE_BASE, "--verify", "source").json
    kept = share_kept(before, exported(in_fp32(out)), want)
    assert 0.88 < kept < 1.05 and said["quantization"]["change_kept"] == pytest.approx(kept, 0.01)
    assert settings_in(out) == settings_in(base)
    old, new = exported(base), exported(out)
    assert {n: (t.dtype, t.shape) for n, t in old.items()} == {
        n: (t.dtype, t.shape) for n, t in new.items()
    }
    untouched = [name for name in old if name.split(".")[-2] not in TUNED]
    assert_same({name: new[name] for name in untouched}, {name: old[name] for name in untouched})
    scales = [name for name in old if "_scale" in name]
    same = torch.cat([(old[name].float() == new[name].float()).flatten() for name in scales])
    assert same.float().mean() > 0.99

    explicit = ("--lora", tmp_path / "lora", "--dequantize", "--quantize", *scheme.split())
    convert(base, *explicit, "--workers", 1, "--memory", "3MiB", dest=tmp_path / "explicit")
    assert digests(tmp_path / "explicit") == digests(out)


def test_nearest_rounding_would_lose_the_merge(convert, base_in, in_fp32, tmp_path, out):
    plain = in_fp32(base := base_in("fp8-channel"))
    want = train_adapter(plain, tmp_path / "lora", 0.005)
    said = convert(base, "--lora", tmp_path / "lora", *LIKE_BASE, "--rounding", "nearest").json
    assert "undoes small changes" in str(said["warnings"])
    assert share_kept(exported(plain), exported(in_fp32(out)), want) < 0.5


def test_the_bytes_do_not_depend_on_where_slabs_cut(convert, base_in, in_fp32, tmp_path, out):
    base = base_in(
        "nvfp4", wide("llama", hidden_size=640, intermediate_size=5200, num_hidden_layers=1)
    )
    train_adapter(in_fp32(base), tmp_path / "lora", 0.02)
    options = ("--lora", tmp_path / "lora", *LIKE_BASE)
    convert(base, *options, "--verify", "source")
    convert(base, *options, "--workers", 2, "--memory", "6MiB", dest=tmp_path / "small")
    assert digests(tmp_path / "small") == digests(out)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_bf16_fine_tune_of_a_quantized_release(convert, base_in, in_fp32, tmp_path, out, scheme):
    plain = in_fp32(base := base_in(scheme))
    want = train_adapter(plain, tmp_path / "lora", 2 * small_share(scheme))
    want = {name: tensor.bfloat16() for name, tensor in want.items()}
    tuned = save_hf(want, tmp_path / "tuned", models.config_in(plain))
    convert(tuned, "--assets", base, *LIKE_BASE, "--verify", "source")
    assert 0.88 < share_kept(exported(plain), exported(in_fp32(out)), want) < 1.05
    assert settings_in(out) == settings_in(base)
    name = next(name for name in exported(base) if "q_proj" in name)
    assert_same({name: exported(out)[name]}, {name: exported(base)[name]})


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "mxfp8"])
def test_the_grid_is_found_without_a_base(convert, base_in, in_fp32, tmp_path, out, scheme):
    plain = in_fp32(base_in(scheme))
    want = {n: t.bfloat16() for n, t in train_adapter(plain, tmp_path / "lora", 0.006).items()}
    tuned = save_hf(want, tmp_path / "tuned", models.config_in(plain))
    convert(tuned, "--quantize", scheme, "--verify", "source")
    assert 0.88 < share_kept(exported(plain), exported(in_fp32(out)), want) < 1.05


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_that_never_had_the_grid_are_rounded_to_nearest(
    convert, base_in, tmp_path, out, scheme, has_weights
):
    base = shutil.copytree(base_in(f"{scheme} --keep-dtype *.1.mlp.down*"), tmp_path / "assets")
    if not has_weights:
        (base / "model.safetensors").unlink()
    convert(tmp_path / "plain", "--assets", base, *LIKE_BASE)
    assert digests(out) == digests(tmp_path / "base")
    assert not set(settings_in(out).get("ignore", ())) ^ set(settings_in(base).get("ignore", ()))


def with_outliers(size):
    """A model in which one weight of every 64 is about `size` times as large as the others."""
    model, random = wide("llama"), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            chosen = weight[:, ::64]
            chosen[:] = (0.3 + torch.rand(chosen.shape, generator=random)) * size * weight.std()
    return model


@pytest.mark.parametrize("size", [30, 300, 3000])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_outliers_are_no_sign_of_a_grid(convert, tmp_path, scheme, size):
    with_outliers(size).save_pretrained(plain := tmp_path / "plain")
    options = ("--quantize", *scheme.split())
    convert(plain, *options, "--rounding", "nearest", dest=(nearest := tmp_path / "nearest"))
    convert(plain, *options, dest=tmp_path / "default")
    convert(plain, "--assets", nearest, *LIKE_BASE, dest=tmp_path / "like-base")
    assert digests(tmp_path / "default") == digests(tmp_path / "like-base") == digests(nearest)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fine_tune_with_outliers_survives(convert, base_in, in_fp32, tmp_path, out, scheme):
    plain = in_fp32(base := base_in(scheme, with_outliers(30)))
    want = train_adapter(plain, tmp_path / "lora", small_share(scheme))
    want = {name: tensor.bfloat16() for name, tensor in want.items()}
    tuned = save_hf(want, tmp_path / "tuned", models.config_in(plain))
    convert(tuned, "--assets", base, *LIKE_BASE)
    assert 0.8 < share_kept(exported(plain), exported(in_fp32(out)), want) < 1.1


@pytest.mark.parametrize("name", ["fp8-block", "ct-fp8-channel", "ct-int4", "mxfp4-gpt-oss"])
def test_a_release_that_has_not_moved_keeps_every_byte(convert, tmp_path, out, name):
    release = FIXTURES / f"quant-{name}" / "checkpoint"
    convert(release, "--dequantize", dest=tmp_path / "bf16")
    convert(tmp_path / "bf16", "--assets", release, *LIKE_BASE, "--verify", "source")
    assert_same(exported(out), exported(release))
    assert settings_in(out) == settings_in(release)


def test_a_large_change_gets_new_scales(convert, base_in, in_fp32, tmp_path, out):
    plain = in_fp32(base := base_in("nvfp4"))
    want = train_adapter(plain, tmp_path / "lora", 3)
    convert(base, "--lora", tmp_path / "lora", *LIKE_BASE, "--verify", "source")
    got, name = exported(in_fp32(out)), "model.layers.0.mlp.down_proj.weight"
    assert (got[name] - want[name]).norm() < 0.15 * want[name].norm()


def test_calibrated_scales_come_from_the_base(convert, tmp_path, out):
    wide("llama").save_pretrained(plain := tmp_path / "plain")
    convert(plain, "--quantize", "fp8-channel", dest=tmp_path / "dynamic")
    config, tensors = models.config_in(tmp_path / "dynamic"), in_fp8(exported(plain), "channel")
    (group,) = config["quantization_config"]["config_groups"].values()
    group["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
    modules = [name.removesuffix("weight_scale") for name in tensors if "_scale" in name]
    tensors |= {f"{module}input_scale": torch.rand(1).bfloat16() for module in modules}
    convert(base := save_hf(tensors, tmp_path / "base", config), *LIKE_BASE)
    assert_same(exported(out), tensors)
    (base / "model.safetensors").unlink()
    said = convert(plain, "--assets", base, *LIKE_BASE, "--overwrite", code=2).err
    assert "calibrated scales" in said


def test_a_new_head_joins_the_list_of_unquantized_modules(convert, base_in, tmp_path, out):
    base = base_in("int4")
    classifier = wide("llama", kind="LlamaForSequenceClassification", intermediate_size=1024)
    convert(models.step(tmp_path / "in", classifier), "--assets", base, *LIKE_BASE)
    assert "score" in settings_in(out)["ignore"]
    _, info = type(classifier).from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]


@pytest.mark.parametrize(("base", "named"), [("gptq-4", "gptq"), ("modelopt-fp8", "modelopt")])
def test_a_scheme_that_cannot_be_written_is_named(convert, base, named):
    said = convert(makers.FOLDER / base, *LIKE_BASE, code=2).err
    assert f"{named}, which ckptflow cannot write" in said


def test_without_a_quantized_base_it_is_refused(convert, tmp_path):
    source = models.step(tmp_path / "in", wide("llama"))
    assert "finds no quantized model" in convert(source, *LIKE_BASE, code=2).err


@pytest.mark.parametrize(("share", "warns"), [(0.0005, True), (0.1, False)])
def test_it_says_how_much_of_a_merge_bf16_keeps(convert, tmp_path, out, share, warns):
    wide("llama").save_pretrained(base := tmp_path / "base")
    convert(base, "--dtype", "fp32", dest=tmp_path / "fp32")
    want = train_adapter(tmp_path / "fp32", tmp_path / "lora", share)
    said = convert(base, "--lora", tmp_path / "lora", "--json").json
    (text,) = (t for t in said["warnings" if warns else "notes"] if "of its change" in t)
    stated = int(text.split("about ")[1].split("%")[0]) / 100
    assert stated == pytest.approx(
        share_kept(exported(tmp_path / "fp32"), exported(out), want), abs=0.05
    )
    assert "of its change" not in json.dumps(
        convert(base, "--lora", tmp_path / "lora", "--dtype", "fp32", "--overwrite", "--json").json
    )


@pytest.mark.parametrize("scheme", ["int4", "fp8-block"])
def test_one_merge_after_another_adds_up(convert, base_in, in_fp32, tmp_path, scheme):
    plain = in_fp32(model := base_in(scheme))
    before, want = exported(plain), train_adapter(plain, tmp_path / "lora", small_share(scheme))
    for number in range(4):
        convert(model, "--lora", tmp_path / "lora", *LIKE_BASE, dest=tmp_path / f"{number}")
        before, model = exported(in_fp32(model)), tmp_path / f"{number}"
        next(model.glob("*ckptflow*")).unlink()  # the manifest would refuse the same adapter
    change = {name: want[name] - tensor for name, tensor in exported(plain).items()}
    want = {name: before[name] + change[name] for name in before}
    assert 0.85 < share_kept(before, exported(in_fp32(model)), want) < 1.1


def test_an_average_of_a_merge_and_its_base_lies_halfway(convert, base_in, in_fp32, tmp_path, out):
    plain = in_fp32(base := base_in("int4"))
    train_adapter(plain, tmp_path / "lora", 0.02)
    convert(base, "--lora", tmp_path / "lora", *LIKE_BASE, dest=(tuned := tmp_path / "tuned"))
    convert(base, "--average", tuned, *LIKE_BASE)
    share = share_kept(exported(plain), exported(in_fp32(out)), exported(in_fp32(tuned)))
    assert share == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fine_tune_whose_base_is_only_a_config(convert, base_in, in_fp32, tmp_path, out, scheme):
    plain = in_fp32(base := base_in(scheme))
    want = train_adapter(plain, tmp_path / "lora", 2 * small_share(scheme))
    want = {name: tensor.bfloat16() for name, tensor in want.items()}
    tuned = save_hf(want, tmp_path / "tuned", models.config_in(plain))
    (base / "model.safetensors").unlink()
    convert(tuned, "--assets", base, *LIKE_BASE)
    assert 0.85 < share_kept(exported(plain), exported(in_fp32(out)), want) < 1.05


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_an_fp16_base_stays_fp16(convert, base_in, out, scheme):
    said = convert(base_in(scheme, wide("llama").half()), *LIKE_BASE).json
    assert models.config_in(out)["dtype"] == "float16"
    assert ("only in bfloat16" in str(said["warnings"])) == (scheme == "mxfp4")
