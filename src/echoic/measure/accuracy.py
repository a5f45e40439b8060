"""How far one model's predictions are from another's."""

import numpy as np
from numpy.typing import NDArray

from echoic.graph.weights import Floats


def mean_kl(reference: Floats, logits: Floats) -> float:
    """KL(reference ‖ logits) in nats, averaged over the rows."""
    expected, found = _log_softmax(reference), _log_softmax(logits)
    return float((np.exp(expected) * (expected - found)).sum(-1).mean())


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
