"""Ops on sound. They take a whole clip at once, so PyTorch's own give it one result."""

from bisect import bisect_right

import torch

from echoic.backends.torch.kernels.paging import LayerPages
from echoic.backends.torch.step import Step
from echoic.graph.ops import HOP

_WINDOW = 400


def unfold(x: torch.Tensor, start: int, width: int) -> torch.Tensor:
    before = max(0, -start)
    flat = torch.nn.functional.pad(x.reshape(-1), (before, width + max(0, start)))
    return flat[before + start :].unfold(0, width, x.shape[1])[: len(x)].clone().contiguous()


def log_mel(samples: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """In float64, which no global setting of PyTorch's makes less exact."""
    window = torch.hann_window(_WINDOW, dtype=torch.float64, device=samples.device)
    spectrum = torch.stft(
        samples.reshape(-1).double(), _WINDOW, HOP, window=window, return_complex=True
    )
    powers = spectrum[:, :-1].real.square() + spectrum[:, :-1].imag.square()
    logs = (powers.T @ filters.double().T).clamp(1e-10, 1e38).log10()
    return ((torch.maximum(logs, logs.max() - 8) + 4) / 4).float().reshape(len(samples), -1)


def capture(queries: torch.Tensor, pages: LayerPages, scale: float, step: Step) -> None:
    """Fills in this layer's captures one by one, so that no shape depends on the batch."""
    batch, (ranges, tables, per_block) = step.batch, step.batch.kinds[-1]
    keys: dict[tuple[int, int], torch.Tensor] = {}
    for place, (row, layer, head) in enumerate(batch.captures):
        if layer != pages.layer:
            continue
        span = bisect_right(batch.spans, row, key=lambda span: span.first_row) - 1
        if (span, head) not in keys:
            own = tables[span].pages[pages.column :: per_block]
            keys[span, head] = pages.view[own, 0, head].flatten(0, 1)[: ranges[row].end].float()
        scores = (keys[span, head] * queries[row, 0, head].float()).sum(1) * scale
        step.probabilities[place] = scores.softmax(0).cpu().numpy()
