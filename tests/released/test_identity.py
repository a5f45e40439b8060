"""The spelling of stored identities, as `docs/stored-formats.md` gives it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from echoic import KvCacheConfig
from echoic.settings.identity import spell, stored_as

from support import pinned

literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
)


@given(literals)
def test_plain_values_are_spelled_as_they_were_released(value):
    assert spell(value) == ascii(value)


def test_a_class_may_be_renamed_and_extended():
    @stored_as("Old", "size=width =depth")
    @dataclass
    class New:
        __module__ = "echoic.new"
        width: int
        depth: float
        more: int = 0
        less: tuple = ()

    assert spell(New(1, 2.0)) == "Old(size=1, 2.0)"
    assert spell(New(1, 2.0, 3, ("a",))) == """Old(size=1, 2.0){"less": "('a',)", "more": "3"}"""


def test_no_class_is_spelled_by_accident():
    with pytest.raises(TypeError, match="KvCacheConfig needs stored_as"):
        spell([KvCacheConfig()])


def test_the_example_in_the_docs_names_a_released_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "stored-formats.md").read_text()
    weights = (pinned.save("llama", tmp_path) / "model.safetensors").read_bytes()
    names = {"weights": weights, "tokens": pinned.prompt_for("llama"), "hashlib": hashlib}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert (pinned.DATA / "disk-cache" / "echoic-blocks" / names["key"].hex()).exists()
