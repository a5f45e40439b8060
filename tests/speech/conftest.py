import pytest

from support.speech import save_listener


@pytest.fixture(scope="session")
def listener(tmp_path_factory):
    return save_listener(tmp_path_factory.mktemp("listener"))
