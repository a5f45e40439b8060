import gc
import importlib.util
import os
import sys

import pytest
from hypothesis import settings

from echoic.backends.choice import has_gpu

if not has_gpu():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--native", help="another build of the native module to test")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # The references' threads would spin on busy cores.
        for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
            os.environ.setdefault(name, "1")
    if path := config.getoption("--native"):
        name = "echoic.backends.cpu._native"
        spec = importlib.util.spec_from_file_location(name, os.path.abspath(path))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and `transformers` bring many objects, which each full collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks.


def pytest_generate_tests(metafunc):
    """A test marked `every_backend` runs on each. All others run on the CPU back end."""
    if metafunc.definition.get_closest_marker("every_backend"):
        metafunc.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.torch)])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Interpreting kernels takes long. The marker lists, by parts of their names, the cases that
    are `quick` enough to run before a merge, and those so `long` that they need a GPU."""
    for item in items:
        shared = item.get_closest_marker("every_backend")
        if shared and item.get_closest_marker("torch"):
            if _is_among(item, shared.kwargs.get("long", ())):
                item.add_marker("gpu")
            elif not _is_among(item, shared.kwargs.get("quick", ())):
                item.add_marker("slow")


def _is_among(item, parts):
    return parts is True or any(part in item.name for part in parts)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("there is no GPU")


@pytest.fixture
def backend():
    return "cpu"


@pytest.fixture
def interpreted(backend):
    """Then a step takes half a second."""
    return backend == "torch" and not has_gpu()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small Llama with random weights and a byte-level tokenizer."""
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_llm(tiny, backend):
    """Opens `tiny`, or another model, until the test ends."""
    from echoic import LLM, KvCacheConfig

    opened = []

    def make(model=tiny, **settings):
        settings = {"backend": backend} | settings
        if settings["backend"] == "torch":  # Several engines are open at once.
            cache = KvCacheConfig.coerce("kv_cache_config", settings.get("kv_cache_config"))
            settings["kv_cache_config"] = cache.replace(max_tokens=cache.max_tokens or 16_384)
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
