"""The Python files that configs name, against transformers' own loader of such files."""

import json

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from ckptcore.formats.assets import kinds
from tests.support import models
from tests.support.side_files import side_files, tokenizer, write
from tools.catalogue import side_files as generator

CODE = {
    "settings.py": "import transformers\n"
    "class MineConfig(transformers.LlamaConfig):\n    model_type = 'mine'\n",
    "net.py": "from .settings import MineConfig\nfrom .layers import Base\n"
    "class Mine(Base):\n    config_class = MineConfig\n",
    "layers.py": "try:\n    from .deep import Base\nexcept ImportError:\n    pass\n",
    "deep.py": "from transformers import LlamaForCausalLM as Base\n",
}
AUTO_MAP = {"AutoConfig": "settings.MineConfig", "AutoModelForCausalLM": "net.Mine"}
CUSTOM = {"model_type": "mine", "architectures": ["Mine"], "auto_map": AUTO_MAP}


@pytest.fixture(scope="module")
def llama():
    return models.tiny("llama")


@pytest.fixture
def step(llama, tmp_path):
    return lambda **config: models.step(tmp_path / "run" / "step", llama, **config)


@pytest.fixture(autouse=True)
def private_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


def assert_loads_as(folder, model):
    loaded = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.testing.assert_close(models.logits(loaded), models.logits(model))


def test_named_code_and_its_imports_are_carried(convert, step, llama, out):
    convert(write(step(**CUSTOM), "train.py", "modeling_old.py", **CODE))
    assert side_files(out) == CODE.keys()
    assert_loads_as(out, llama)


def test_the_code_is_never_run_and_may_import_in_a_circle(convert, step, tmp_path, out):
    mark = tmp_path / "ran"
    code = CODE | {"deep.py": f"open({str(mark)!r}, 'w')\nfrom .net import Mine\n"}
    convert(write(step(**CUSTOM), **code))
    assert side_files(out) == CODE.keys() and not mark.exists()


def test_assets_fill_in_the_code_that_a_run_lacks(convert, step, tmp_path, out):
    edited = CODE["net.py"] + "# the run's own\n"
    assets = write(tmp_path / "assets", "train.py", **CODE)
    convert(write(step(**CUSTOM), **{"net.py": edited}), "--assets", assets)
    assert side_files(out) == CODE.keys() and (out / "net.py").read_text() == edited


def test_a_runs_folder_has_the_code_of_its_steps(convert, step, out):
    run = write((source := step(**CUSTOM)).parent, "train.py", **CODE)
    convert(source, "--run-folder", run)
    assert side_files(out) == CODE.keys()


@pytest.mark.parametrize("lost", ["settings.py", "net.py", "deep.py"])
def test_missing_code_is_refused_but_for_resharding(convert, step, out, lost):
    source = write(step(**CUSTOM), **{name: text for name, text in CODE.items() if name != lost})
    assert lost in convert(source, code=3).err
    assert lost in convert(source, "--select", "all").err
    assert models.config_in(out)["auto_map"] == AUTO_MAP


def test_a_built_in_class_loads_without_the_missing_code(convert, step, llama, out):
    source = write(step(auto_map=AUTO_MAP), **{"settings.py": CODE["settings.py"]})
    assert "auto_map is left out" in convert(source).out
    assert not side_files(out)
    assert_loads_as(out, llama)


def test_code_in_another_repository_is_not_looked_for(convert, step, out):
    elsewhere = {key: f"org/name--{value}" for key, value in AUTO_MAP.items()}
    convert(write(step(**CUSTOM | {"auto_map": elsewhere}), "net.py"))
    assert models.config_in(out)["auto_map"] == elsewhere and not side_files(out)


def test_other_heads_and_pipelines_are_kept_if_their_code_is_there(convert, step, out):
    auto_map = AUTO_MAP | {"AutoModelForSequenceClassification": "lost.Classifier"}
    pipelines = {"mine": {"impl": "pipe.Mine"}, "lost": {"impl": "lost.Pipeline"}}
    source = step(**CUSTOM | {"auto_map": auto_map, "custom_pipelines": pipelines})
    convert(write(source, **CODE, **{"pipe.py": ""}))
    config = models.config_in(out)
    assert config["auto_map"] == AUTO_MAP and list(config["custom_pipelines"]) == ["mine"]
    assert side_files(out) == {*CODE, "pipe.py"}


@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": ["tok.Mine", None]}, ["tok.Mine", None]])
def test_a_custom_tokenizer_has_its_code_and_vocabulary(convert, step, out, auto_map):
    carried = {
        "tokenizer_config.json": {"tokenizer_class": "Mine", "auto_map": auto_map},
        "tok.py": "NAME = 'words.lst'\nLOG = 'keys.txt'\n"
        "class Mine:\n    vocab_files_names = {'vocab_file': NAME, 'other': '.env'}\n",
        "words.lst": "a b",
        "mine.tiktoken": "IQ== 0\nIg== 1\n",
    }
    convert(source := write(step(), "keys.txt", "keys.tiktoken", ".env", **carried))
    assert side_files(out) == carried.keys()
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in carried)
    (source / "tok.py").unlink()
    assert "tok.py" in convert(source, "--overwrite", code=3).err


def test_a_built_in_tokenizer_loads_without_the_missing_code(convert, step, out):
    tokenizer().save_pretrained(source := step())
    config = json.loads((source / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": [None, "lost.Mine"]}
    convert(write(source, **{"tokenizer_config.json": config}))
    assert AutoTokenizer.from_pretrained(out, trust_remote_code=True)("w4 w7").input_ids == [4, 7]


def test_a_processor_and_its_parts_have_their_code(convert, step, out):
    images = {"auto_map": {"AutoImageProcessor": "images.Mine"}}
    config = {"auto_map": {"AutoProcessor": "both.Mine"}, "image_processor": images}
    carried = {"processor_config.json": config, "both.py": "", "images.py": ""}
    convert(source := write(step(), "processing_old.py", **carried))
    assert side_files(out) == carried.keys()
    (source / "images.py").unlink()
    assert "images.py" in convert(source, "--overwrite", code=3).err


def test_the_data_has_the_files_of_the_installed_transformers():
    names = generator.tokenizer_files() | {*transformers.BertTokenizer.vocab_files_names.values()}
    assert [name for name in names if not kinds.is_asset(name)] == []
