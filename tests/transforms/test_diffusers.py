"""Models of diffusers, against diffusers' own loader."""

import pytest
import torch
from diffusers import AutoencoderKL, DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel

from ckptcore.models import diffusers
from ckptcore.models.check import by_class, empty_model
from tests.support.tensors import assert_same, save_dcp
from tools.catalogue import diffusers_roots

OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def tiny_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(sample_size=8, block_out_channels=[8], norm_num_groups=2, **blocks)


def tiny_vae():
    return AutoencoderKL(block_out_channels=[8], norm_num_groups=2)


def step(folder, model, state):
    model.save_config(folder)
    torch.save({"state_dict": state, "epoch": 1}, folder / "last.ckpt")
    return folder


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_a_diffusers_model_and_its_average(convert, tmp_path, out, size):
    unet = tiny_unet()
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(pipeline := tmp_path / "pipeline")
    assert f"models: {pipeline}/unet." in convert(pipeline, code=2).err
    average = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    average.save_pretrained(tmp_path / "unet_ema")
    unet.save_config(save_dcp({"model": unet.state_dict()}, tmp_path / "sharded"))
    for source in ("pipeline/unet", "unet_ema", "sharded"):
        convert(tmp_path / source, "--max-shard-size", size, "--overwrite", "--verify", "source")
        assert_same(UNet2DModel.from_pretrained(out).state_dict(), unet.state_dict())


@pytest.mark.parametrize("wanted", ["unet", "vae"])
def test_the_config_chooses_among_wrapped_models(convert, tmp_path, out, wanted):
    wrapper = torch.nn.ModuleDict({"unet": tiny_unet(), "vae": tiny_vae()})
    model = wrapper[wanted]
    result = convert(step(tmp_path / "in", model, wrapper.state_dict()), "--json").json
    assert result["checked"] == "diffusers" and result["loads"]
    assert_same(type(model).from_pretrained(out).state_dict(), model.state_dict())


def test_two_models_of_one_class_need_select(convert, tmp_path, out):
    wrapper = torch.nn.ModuleDict({"teacher": tiny_unet(), "student": tiny_unet()})
    source = step(tmp_path / "in", wrapper.student, wrapper.state_dict())
    assert "state_dict.student., state_dict.teacher." in convert(source, code=2).err
    convert(source, "--select", "state_dict.student.")
    assert_same(UNet2DModel.from_pretrained(out).state_dict(), wrapper.student.state_dict())


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("conv_in.bias", None), ("conv_in.bias", torch.ones(3)), ("conv_in.gain", torch.ones(8))],
)
def test_a_missing_misshapen_or_unused_tensor_is_refused(convert, tmp_path, name, tensor):
    state = (unet := tiny_unet()).state_dict() | {name: tensor}
    state = {key: value for key, value in state.items() if value is not None}
    assert name in convert(step(tmp_path / "in", unet, state), code=3).err


def test_old_attention_names_load_from_one_file_only(convert, tmp_path, out):
    state = (vae := tiny_vae()).state_dict()
    for new, old in OLD_NAMES.items():
        state = {name.replace(new, old): tensor for name, tensor in state.items()}
    source = step(tmp_path / "in", vae, state)
    assert convert(source, "--json").json["loads"]
    assert_same(AutoencoderKL.from_pretrained(out).state_dict(), vae.state_dict())
    sharded = convert(source, "--json", "--max-shard-size", "10kB", dest=tmp_path / "sharded")
    assert sharded.json["loads"] is False


def test_without_diffusers_the_names_are_the_same_and_unchecked(
    convert, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(by_class, "find_spec", lambda name: None)
    wrapper = torch.nn.ModuleDict({"unet": tiny_unet()})
    said = convert(step(tmp_path / "in", wrapper.unet, wrapper.state_dict())).err
    assert "diffusers is not installed" in said
    assert_same(UNet2DModel.from_pretrained(out).state_dict(), wrapper.unet.state_dict())


@pytest.mark.slow
def test_every_class_passes_its_check_and_is_found_in_a_wrapper():
    built = 0
    for name, kind in diffusers_roots.model_classes().items():
        if (model := diffusers_roots.build_default(kind)) is None:
            continue
        built += 1
        config = {**model.config, "_class_name": name, "_diffusers_version": "0"}
        shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
        for prefix in ("", "wrapped."):
            assert diffusers.find_prefixes([prefix + key for key in shapes], config) == [prefix], (
                name
            )
        request = {
            "library": "diffusers",
            "class_name": name,
            "config": config,
            "old_buffers": ["^$"],
        }
        reply = empty_model.answer(request | {"models": [{"shapes": shapes, "packed": []}]})
        (found,) = reply["mismatches"]
        assert not (found["missing"] or found["misshapen"] or found["surplus"]), name
    assert built > 100
