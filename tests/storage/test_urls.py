import pytest

from tests.support.tensors import assert_same, exported, save_dcp, weights


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_dcp(weights(), tmp_path / "in")


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:", "FILE://"])
def test_file_urls_mean_what_they_do_elsewhere(cli, source, tmp_path, start):
    cli("convert", source, f"{start}{tmp_path}/my%20model", "--direct")
    assert_same(exported(tmp_path / "my model"), weights())


@pytest.mark.parametrize(
    "dest", ["s3:/bucket/m", "s3:bucket/m", "gs:\\\\bucket\\m", " s3://bucket/m", "file://far/m"]
)
def test_a_mistyped_url_is_not_taken_for_a_folder(cli, source, tmp_path, dest):
    cli("convert", source, dest, "--direct", code=2)
    assert list(tmp_path.iterdir()) == [source]
