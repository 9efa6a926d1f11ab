"""The private parts of other libraries that storage uses. A release that moves one fails here."""

import re
from pathlib import Path

import fsspec

import ckptcore
from ckptcore.storage import s3_client, store


def test_botocore_still_has_endpoint_http_session_send(proxy):
    assert callable(s3_client.client()._boto._endpoint.http_session.send)


def test_botocore_still_sends_a_signed_request_again_with_another_range(fs, proxy, monkeypatch):
    monkeypatch.setattr(s3_client, "_SIGNATURE_SECONDS", 10**12)  # one period for the whole test
    fs.pipe_file("bucket/ranges", data := bytes(range(256)))
    file = store(url := "s3://bucket/ranges").open(url)
    assert file.read(3, 5) == data[3:8]
    calls = []
    s3_client.client()._boto.meta.events.register("before-call.s3", lambda **_: calls.append(1))
    assert file.read(200, 9) == data[200:209] and not calls
    first, second = (headers for *_, headers in proxy.log)
    assert (first["Range"], second["Range"]) == ("bytes=3-7", "bytes=200-208")
    assert first["Authorization"] == second["Authorization"]


def test_fsspec_still_has_get_kwargs_from_urls_and_strip_protocol():
    kind = fsspec.get_filesystem_class("ftp")
    assert kind._get_kwargs_from_urls("ftp://127.0.0.1:21") == {"host": "127.0.0.1", "port": 21}
    assert kind._strip_protocol("ftp://127.0.0.1:21/a/b") == "/a/b"


def test_each_librarys_private_parts_stay_in_one_module():
    private = re.compile(r"\._(endpoint|get_kwargs_from_urls|strip_protocol)\b")
    modules = Path(ckptcore.__file__).parent.rglob("*.py")
    found = {(part, path.name) for path in modules for part in private.findall(path.read_text())}
    assert found == {
        ("endpoint", "s3_client.py"),
        ("get_kwargs_from_urls", "generic.py"),
        ("strip_protocol", "generic.py"),
    }
