import pytest

from support.encoder_decoder import MODELS, save_model


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """Each `transformers` model and its folder."""
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    return {name: (save_model(name, folder), folder) for name, folder in folders.items()}
