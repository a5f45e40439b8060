import pytest

from support.server import command_server
from support.speech import save_listener
from support.vision import save_vision_model


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    save_vision_model("idefics3", folder)
    return folder


@pytest.fixture(scope="session")
def server(tiny, seer, tmp_path_factory):
    """A text model named `tiny`, a vision model `seer` and a speech model `listener`."""
    listener = save_listener(tmp_path_factory.mktemp("listener"))
    names = [f"--served-model-name={name}" for name in ("tiny", "seer", "listener")]
    with command_server(tiny, seer, listener, *names, "--max-audio-seconds", 20) as server:
        yield server
