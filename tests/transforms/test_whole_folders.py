"""What a model needs beside its weights, by the libraries that load it."""

import pytest
import transformers

from tests.support import training
from tests.support.tensors import assert_same, save_dcp, save_hf, weights


def test_a_sentence_transformer_gives_the_same_embeddings(convert, tmp_path, out):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bert")
    layers = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(8, "cls")]
    model = SentenceTransformer(modules=[*layers, modules.Dense(8, 3), modules.Normalize()])
    model.save(str(source := tmp_path / "in"), create_model_card=False)
    for name in ("LICENSE", "notes.txt"):
        (source / name).write_text(name)
    assert "Left behind: notes.txt" in convert(source).out
    assert (out / "LICENSE").exists()
    assert (SentenceTransformer(str(out)).encode(["a b", "b"]) == model.encode(["a b", "b"])).all()
    model[2].linear.weight.data += 1
    model.save(str(trained := tmp_path / "trained"), create_model_card=False)
    convert(trained, "--assets", source, "--overwrite")
    assert (SentenceTransformer(str(out)).encode(["a b"]) == model.encode(["a b"])).all()
    assert "2_Dense" in convert(trained, "--average", source, "--overwrite", code=3).err


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_a_diffusers_model_and_its_average(convert, tmp_path, out, size):
    from diffusers import DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(sample_size=8, block_out_channels=[8], norm_num_groups=2, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(pipeline := tmp_path / "pipeline")
    assert f"models: {pipeline}/unet." in convert(pipeline, code=2).err
    average = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    average.save_pretrained(tmp_path / "unet_ema")
    unet.save_config(save_dcp({"model": unet.state_dict()}, tmp_path / "sharded"))
    for source in ("pipeline/unet", "unet_ema", "sharded"):
        convert(tmp_path / source, "--max-shard-size", size, "--overwrite", "--verify", "source")
        assert_same(UNet2DModel.from_pretrained(out).state_dict(), unet.state_dict())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.symlink_to("../blobs/3fa9"), "leads nowhere"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_a_hollow_tokenizer_is_an_error(convert, tmp_path, make, words):
    make((source := save_hf(weights(), tmp_path / "in")) / "tokenizer.model")
    assert words in convert(source, code=3).err


def test_a_hub_id_is_one_only_where_no_path_is(cli, tmp_path, monkeypatch):
    from ckptcore import Job

    monkeypatch.chdir(tmp_path)
    training.llama().save_pretrained("org/base")
    for typed, meant in (
        ("Qwen/Qwen3-8B", "hf://Qwen/Qwen3-8B"),
        ("org/typo", f"{tmp_path}/org/typo"),
    ):
        job = Job(source="in", dest="out", assets=typed, base=typed).absolute()
        assert job.assets == job.base == meant
