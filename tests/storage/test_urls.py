import traceback

import pytest

from ckptcore.errors import redact
from ckptcore.storage import urls
from ckptcore.storage.retry import retrying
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


PASSWORDS = [
    "ab/",
    "a/b//../",
    "a@b",
    "a@b/",
    "a?b",
    "a#b",
    "a?b/",
    "a:b/",
    "a b/",
    "/",
    "a://",
    "",
]
SECRET = "Xq7secret"


@pytest.mark.parametrize("start", [*PASSWORDS, "12/", "12?"])
@pytest.mark.parametrize("user", ["me", "me@example.org", ""])
def test_a_password_is_redacted(user, start):
    url = f"sftp://{user}:{start}{SECRET}@host:22/run/step"
    assert redact(f"Cannot read {url} or {url}.") == (
        "Cannot read sftp://host:22/run/step or sftp://host:22/run/step."
    )


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/name@revision/config.json",
        "hf://org/name@refs/pr/1",
        "abfs://container@account.dfs.core.windows.net/model",
        "s3://bucket/run:1/step@2",
        "hdfs://name.node:8020/user/me@CORP/step",
        "ftp://127.0.0.1:2121/run@2",
        "ftp://[::1]:2121/run@2",
        "s3://bucket: ask admin@example.org",
        "http://server:4200 is down, so ask admin@example.org",
        "/data/me:you@home",
    ],
)
def test_an_ordinary_url_stays_readable(text):
    assert redact(text) == text
    assert " " in text or urls.normalize(text) == text


@pytest.mark.parametrize("start", [*PASSWORDS, "12/"])
@pytest.mark.parametrize("scheme", ["memory://", "memory:/", "memory:", "file://", "unknown://"])
def test_no_command_shows_a_password(cli, source, out, scheme, start):
    url = f"{scheme}Kz9user:Wv3{start}{SECRET}@host/step".replace("Wv312/", "12/")
    for arguments in (
        ("convert", url, out, "--direct"),
        ("convert", source, out, "--direct", "--assets", url),
        ("convert", source, out, "--direct", "--ranks", f"{'x' * 50} {url}"),
        ("diff", url, source),
        ("inspect", url),
        ("verify", url),
        ("clean", url),
    ):
        if "--ranks" in arguments and scheme == "memory:":
            continue  # without a slash, nothing marks the text as a URL
        outcome = cli(*arguments, "--json", code=(0, 2, 3, 4, 5))
        shown = outcome.out + outcome.err
        assert SECRET not in shown and "Wv3" not in shown, arguments
    assert not out.exists()


def test_a_librarys_error_loses_the_password():
    url = f"s3://key:{SECRET}@bucket/step"

    for kind in (ValueError, FileNotFoundError):

        def fail(kind=kind):
            raise kind(f'Invalid bucket name "key:{SECRET}@bucket"')

        with pytest.raises(OSError, match='Invalid bucket name "bucket"') as caught:
            retrying(url, fail)
        assert SECRET not in "".join(traceback.format_exception(caught.value))
