"""What makes a model an embedder or a reranker: its recipe, and the layers after its pooling."""

import re
from typing import Any

from echoic.graph.graph import Graph
from echoic.graph.ops import Features, Op
from echoic.loading.recipe import MODULES, Recipe, has_pooling, read_cross_encoder, read_embedder
from echoic.loading.source import Source
from echoic.models.bert import Bert
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.weights import Weights

_EMBEDDER_NAMES = re.compile(r"embed|\b(gte|e5|bge)\b|Model']$", re.IGNORECASE)


def find_recipe(source: Source, config: Decoder) -> Recipe | None:
    """The Hub is asked only about a likely decoder, so a cached chat model needs no network."""
    named = str(source.config.get("architectures"))
    if isinstance(config, Bert):
        if "ForSequenceClassification" in named:
            return read_cross_encoder(source.read_json, source.config, config.classifier)
        return read_embedder(source.read_json)
    may_fetch = bool(_EMBEDDER_NAMES.search(f"{source.name} {named}"))
    if config.encoder or not has_pooling(source.read_json(MODULES, fetch=may_fetch)):
        return None
    return read_embedder(source.read_json)


def head_graph(recipe: Recipe, weights: Weights) -> Graph:
    """From pooled rows, as its features."""
    x: Op = Features(weights.width * len(recipe.modes))
    for layer in recipe.layers:
        how: Any = (
            {"soft_cap": 1.0} if layer.activation == "tanh" else {"activation": layer.activation}
        )
        own = weights.at(biased=layer.biased, precision="full")
        x = own.linear(x, layer.name, layer.outputs, **how)
    return Graph(hidden=x)
