"""`transformers` with cuBLAS and SDPA, as the peer on a GPU."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from transformers import AutoConfig, AutoModelForCausalLM


class _FixedCache:
    """Keys of one depth. Each step writes the last slot, so nothing is copied or masked."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> None:
        self._layers = torch.randn(shape, dtype=dtype, device=device)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        all_keys, all_values = self._layers[layer]
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        return all_keys, all_values


class Baseline:
    def __init__(self, folder: Path, device: str) -> None:
        self._config, self._device = AutoConfig.from_pretrained(folder), device
        with torch.device(device):
            made = AutoModelForCausalLM.from_config(self._config, attn_implementation="sdpa")
        self._model = made.eval()

    @torch.no_grad()
    def prefill_rate(self, length: int, repeats: int) -> float:
        """Tokens a second of its eager forward pass."""
        ids = torch.randint(self._config.vocab_size, (1, length), device=self._device)
        return length / _least_seconds(lambda: self._model(ids, logits_to_keep=1).logits, repeats)

    @torch.no_grad()
    def decode_rate(self, depth: int, streams: int, repeats: int) -> float:
        """Tokens a second of its layers, replayed as one CUDA graph."""
        config, body, device = self._config, self._model.model, self._device
        heads = streams, config.num_key_value_heads, depth, config.head_dim
        cache = _FixedCache((config.num_hidden_layers, 2, *heads), body.dtype, device)
        ids = torch.randint(config.vocab_size, (streams, 1), device=device)
        turns = body.rotary_emb(body.embed_tokens(ids), torch.full_like(ids, depth - 1))

        def step() -> torch.Tensor:
            x = body.embed_tokens(ids)
            for layer in body.layers:
                x = layer(x, position_embeddings=turns, past_key_values=cache)
            return self._model.lm_head(body.norm(x)).argmax(-1)

        return streams / _least_seconds(_captured(step) if device == "cuda" else step, repeats)


def _captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    step()  # cuBLAS cannot start during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def _least_seconds(work: Callable[[], torch.Tensor], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        started = perf_counter()
        work().cpu()
        times.append(perf_counter() - started)
    return min(times)
