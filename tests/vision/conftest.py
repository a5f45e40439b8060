import threading

import pytest

from echoic.inputs.vision.images import InputImage

from support.vision import NAMES, save_vision_model


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    """Each family's `transformers` model and its folder."""
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    return {name: (save_vision_model(name, folder), folder) for name, folder in folders.items()}


@pytest.fixture(params=NAMES)
def folder(request, vision_models):
    return vision_models[request.param][1]


@pytest.fixture
def qwen(vision_models):
    return vision_models["qwen2_5_vl"][1]


@pytest.fixture
def llm(make_llm, folder):
    return make_llm(folder)


@pytest.fixture
def cold(make_llm, folder):
    return make_llm(folder, kv_cache_config={"enable_block_reuse": False})


@pytest.fixture
def decodes(monkeypatch):
    """The name of the thread in which each picture was decoded."""
    calls, decode = [], InputImage.decode

    def record(*arguments):
        calls.append(threading.current_thread().name)
        return decode(*arguments)

    monkeypatch.setattr(InputImage, "decode", record)
    return calls
