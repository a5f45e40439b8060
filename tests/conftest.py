import importlib.util
import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--native", help="another build of the native module to test")


def pytest_configure(config):
    if path := config.getoption("--native"):
        name = "echoic.backends.cpu._native"
        spec = importlib.util.spec_from_file_location(name, os.path.abspath(path))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small Llama with random weights and a byte-level tokenizer."""
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_llm(tiny):
    """Opens `tiny`, or another model, until the test ends."""
    from echoic import LLM

    opened = []

    def make(model=tiny, **settings):
        opened.append(LLM(model, **settings))
        return opened[-1]

    yield make
    for llm in opened:
        llm.shutdown()


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture
def cold(make_llm):
    """The reference for exactness: use it for one request at a time."""
    return make_llm(kv_cache_config={"enable_block_reuse": False})
