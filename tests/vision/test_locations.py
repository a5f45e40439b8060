"""The bytes that a URL stands for."""

import base64

import pytest

from echoic import RequestError
from echoic.inputs.locations import read_bytes

DATA = bytes(range(256))


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_every_spelling_of_base64(encode):
    assert read_bytes(f"data:image/png;base64,{encode(DATA).decode()}", "it") == DATA


@pytest.mark.parametrize("url", ["data:;base64,\ud800", "data:;base64,A", "file://[a/b.png"])
def test_a_bad_url_is_a_bad_request(url):
    with pytest.raises(RequestError, match="the picture"):
        read_bytes(url, "the picture")


def test_the_host_of_a_file_url_is_not_dropped(tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    assert read_bytes(f"file://localhost{path}", "it") == read_bytes(path.as_uri(), "it") == DATA
    with pytest.raises(RequestError, match="names a host"):
        read_bytes(f"file://pictures{path}", "it")
