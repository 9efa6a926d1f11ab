import json
import zlib

import pytest
import xxhash
from safetensors import safe_open

from tests.support.tensors import assert_same, digests, exported, raw, save_dcp, weights


def test_files_are_cut_by_size(convert, tmp_path, out):
    convert(save_dcp(weights(count=5), tmp_path / "in"), "--max-shard-size", 2 * 96)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    files = [f"model-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 2, 3)]
    assert index == {
        "metadata": {"total_size": 480},
        "weight_map": dict(zip(weights(count=5), files, strict=True)),
    }
    assert_same(exported(out), weights(count=5))
    with safe_open(out / files[0], "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("as_index", [False, True])
def test_files_are_cut_by_a_map(convert, tmp_path, out, as_index):
    numbers = {"layer0.weight": 2, "layer1.weight": 1, "layer2.weight": 2, "lm_head.weight": 1}
    files = {name: f"model-0000{number}-of-00002.safetensors" for name, number in numbers.items()}
    (tmp_path / "map.json").write_text(json.dumps({"weight_map": files} if as_index else numbers))
    options = ("--file-map", tmp_path / "map.json")
    assert (
        "layer3.weight"
        in convert(save_dcp(weights(count=4), tmp_path / "more"), *options, code=2).err
    )
    convert(save_dcp(weights(), tmp_path / "in"), *options)
    del files["lm_head.weight"]
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"] == files
    assert_same(exported(out), weights())


def test_output_does_not_depend_on_threads_or_memory_and_its_hashes_are_as_documented(
    convert, tmp_path, out
):
    tensors = weights(shape=(1531, 1009))
    source = save_dcp(tensors, tmp_path / "in")
    convert(source, "--workers", 5)
    convert(source, "--workers", 1, "--memory", "1MB", dest=tmp_path / "other")
    assert digests(out, "*") == digests(tmp_path / "other", "*")
    record = json.loads((out / "ckptflow.json").read_text())["files"]["model.safetensors"]
    assert record["crc32"] == f"{zlib.crc32((out / 'model.safetensors').read_bytes()):08x}"
    assert len(record["tensors"]) == 3
    for piece in record["tensors"]:
        data = raw(tensors[piece["name"]])
        blocks = (
            xxhash.xxh3_128_digest(data[at : at + 2**20]) for at in range(0, len(data), 2**20)
        )
        assert piece["hash"] == xxhash.xxh3_128_hexdigest(b"".join(blocks))
