"""What a model needs beside its weights, by the libraries that load it."""

import pytest
import transformers

from tests.support import training
from tests.support.side_files import side_files, write
from tests.support.tensors import save_hf, weights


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
    write(source, "2_Dense/.env", "2_Dense/notes.txt", "1_Pooling/.git/config")
    assert "Left behind: notes.txt" in convert(source).out
    layers = {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    assert {name for name in side_files(out) if name.startswith(("1_", "2_"))} == layers
    assert (out / "LICENSE").exists()
    assert (SentenceTransformer(str(out)).encode(["a b", "b"]) == model.encode(["a b", "b"])).all()
    model[2].linear.weight.data += 1
    model.save(str(trained := tmp_path / "trained"), create_model_card=False)
    convert(trained, "--assets", source, "--overwrite")
    assert (SentenceTransformer(str(out)).encode(["a b"]) == model.encode(["a b"])).all()
    assert "2_Dense" in convert(trained, "--average", source, "--overwrite", code=3).err


def test_a_routers_layers_and_a_custom_layer_are_carried(convert, tmp_path, out):
    training.llama().save_pretrained(source := tmp_path / "in")
    classes = {"": "custom_st.Encoder", "1_Router": "sentence_transformers.models.Router"}
    classes["2_Mine"] = "installed.package.Mine"
    carried = {
        "modules.json": [{"path": path, "type": name} for path, name in classes.items()],
        "custom_st.py": "",
        "1_Router/router_config.json": {"types": {"query": "sentence_transformers.models.Dense"}},
        "1_Router/query/config.json": {},
        "2_Mine/centroids.npy": "",
    }
    write(source, "1_Router/old/config.json", "2_Mine/.env", "2_Mine/train.py", **carried)
    convert(source)
    assert side_files(out) == carried.keys()
    (source / "custom_st.py").unlink()
    assert "custom_st.py" in convert(source, "--overwrite", code=3).err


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
