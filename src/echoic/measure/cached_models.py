"""What the models in the Hub's cache take, and whether they can run here."""

import os
from typing import Any, NamedTuple

from echoic.backends.choice import place
from echoic.backends.cpu.packing import Packing
from echoic.errors import ConfigError
from echoic.loading.gguf import locate
from echoic.loading.hub_cache import CachedModel
from echoic.models.loader import Model


class Assessment(NamedTuple):
    model: str
    revision: str
    bytes: int
    weights: str | None = None
    runs: bool = False
    fits: bool | None = None
    problem: str | None = None


def assess(cached: CachedModel) -> Assessment:
    """On the CPU, with the default settings. It reads the files' headers."""
    name = cached.name if cached.revision == "main" else f"{cached.name} ({cached.revision:.12})"
    found = Assessment(name, cached.revision, cached.bytes)
    try:
        model = Model(cached.path, None, dummy=False)
        graphs, scheme = list(model.graphs().values()), model.checkpoint.scheme
        saved = model.source.saved
        if cached.path.is_file():  # A GGUF file holds its tokenizer.
            model.load_tokenizer(None)
        packing = Packing(model.choose_dtype("auto", None), saved and saved.quantization, scheme)
        weights = packing.quantization or scheme or packing.dtype
        tag = cached.name.partition(":")[2]
        weights = tag.upper() if tag and not locate.is_gguf(tag) else weights
        found = found._replace(weights=weights, runs=True, fits=False)
        packing.check_fit("it", graphs)
    except ConfigError as error:
        problem = " ".join(str(error).replace(str(cached.path), "it").split())
        return found._replace(problem=problem)
    return found._replace(fits=True)


def pull_model(name: str, revision: str | None, quantization: Any) -> None:
    """In the order of a start, so that what cannot run is refused before its weights come."""
    if os.path.exists(os.path.expanduser(name)):
        raise ConfigError(f"{name} is on the disk already; name a model on the Hub")
    model = Model(name, revision, dummy=False)
    model.end_ids(model.load_tokenizer(None))
    model.load_processor()
    if not model.source.is_downloaded:
        place().load.check_fit(name, *model.outline("auto", quantization))
    model.graphs()
