"""A checkpoint's own head for multi-token prediction, as one more layer of attention.

The head reads a position's hidden row beside the *next* token, which a shared prefix does not fix.
So slot i holds hidden row i - 1 and token i, and then depends on the prefix alone. The decoder's
pass writes it, and a convolution of two taps carries the hidden row across steps and snapshots.
"""

from collections.abc import Sequence
from dataclasses import replace

from echoic.graph.graph import Graph
from echoic.graph.ops import (
    Attention,
    Columns,
    Convolution,
    Embed,
    Features,
    Linear,
    Op,
    OutputRows,
)
from echoic.graph.storage import KV, Recurrent, Storage
from echoic.graph.weights import Weight
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.weights import Weights


def head_storage(config: Decoder, layers: Sequence[Storage]) -> list[Storage]:
    """It follows the model's `layers`."""
    return [[own for own in layers if isinstance(own, KV)][-1], Recurrent(config.hidden_size, 2)]


def graphs_with_head(config: Decoder, weights: Weights, logits: Op) -> dict[str, Graph]:
    """The `decoder`, which also gives its output rows' hidden rows; and a step of the `drafter`."""
    assert isinstance(logits, Linear)
    assert logits.norm is not None
    layer, size = len(config.storage), config.hidden_size
    embedded = next(op for op in Graph(logits).ops if isinstance(op, Embed))
    older_tap = Weight("", (size, 1)).then("add", 1).then("columns", (0, -1))
    previous = Convolution(logits.x.normalized(logits.norm), layer + 1, older_tap)
    ops = Graph(config.predict_ahead(weights, embedded, previous, layer)).ops
    whole = next(op for op in ops if isinstance(op, Attention) and op.layer == layer)
    keys_and_values = Columns(whole.x, whole.width, whole.x.width - whole.width)
    write = replace(whole, x=keys_and_values, heads=0, query_norm=None)
    last = OutputRows(logits.x)
    decoder = Graph(write, logits=replace(logits, x=last), hidden=last.normalized(logits.norm))

    hidden = OutputRows(config.predict_ahead(weights, replace(embedded), Features(size), layer))
    drafter = Graph(logits=replace(logits, x=hidden, norm=None), hidden=hidden)
    return {"decoder": decoder, "drafter": drafter}
