import pytest

pytest.importorskip("triton")


@pytest.fixture
def backend():
    return "torch"
