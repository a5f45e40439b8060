"""FlashInfer's paged attention, for the layers whose rule it can express."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from echoic.backends.torch.kernels.paging import LayerPages
from echoic.backends.torch.step import Step
from echoic.errors import ConfigError
from echoic.graph.attention import AttentionRule, Chunked, Full, Window
from echoic.graph.batch import PageTable
from echoic.graph.storage import PageLayout

HEAD_SIZES = (64, 128, 256)
_WORKSPACE_BYTES = 128 << 20

Attend = Callable[[Step, torch.Tensor, LayerPages], torch.Tensor]


@dataclass
class PagedRequests:
    """The first arguments of FlashInfer's `plan`, under its names."""

    qo_indptr: list[int] = field(default_factory=lambda: [0])
    paged_kv_indptr: list[int] = field(default_factory=lambda: [0])
    paged_kv_indices: list[int] = field(default_factory=list)
    paged_kv_last_page_len: list[int] = field(default_factory=list)


def can_express(kind: AttentionRule, block: int) -> bool:
    """Its requests start at a page's first slot, and a query has one rotation."""
    if isinstance(kind, Chunked):
        return kind.size % block == 0
    return isinstance(kind, Full | Window) and not kind.sinks


def paged_requests(
    kind: AttentionRule,
    block: int,
    spans: Sequence[tuple[int, int, int]],
    tables: Sequence[PageTable],
) -> PagedRequests:
    """The page table of a step. `tables` have one page for each block.

    FlashInfer takes a request's length from its pages, and puts the queries at the end. So the list
    ends with the page of the last query, whatever is reserved for later chunks of the prompt. It
    starts with the first page that a query sees. Each of Llama 4's chunks is a request of its own.
    """
    requests = PagedRequests()
    for (_, first, count), (pages, _, gap) in zip(spans, tables, strict=True):
        end = first + count
        while first < end:
            begin = kind.keys(first)[1]
            length = min(end, begin + kind.size) if isinstance(kind, Chunked) else end
            requests.qo_indptr.append(requests.qo_indptr[-1] + length - first)
            requests.paged_kv_indices += pages[begin // block - gap : -(-length // block) - gap]
            requests.paged_kv_indptr.append(len(requests.paged_kv_indices))
            requests.paged_kv_last_page_len.append((length - 1) % block + 1)
            first = length
    return requests


class FlashInfer:
    def __init__(self, layout: PageLayout, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            raise ConfigError("attn_backend='FLASHINFER' needs dtype='bfloat16' or 'float16'")
        try:
            import flashinfer
        except ImportError as error:
            raise ConfigError(
                f"attn_backend='FLASHINFER' needs the flashinfer extra ({error}): "
                'pip install ".[flashinfer]"'
            ) from None
        self.version: str = flashinfer.__version__
        self.layers = 0
        """How many it has taken."""
        self._new_wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        self._layout = layout
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[int, int, float, float], Any] = {}

    def for_layer(self, kind: int, scale: float, cap: float) -> Attend | None:
        own = self._layout.kinds[kind]
        if own.head_size not in HEAD_SIZES or not can_express(own.rule, self._layout.block):
            return None
        self.layers += 1

        def attend(step: Step, queries: torch.Tensor, pages: LayerPages) -> torch.Tensor:
            key = kind, pages.column, scale, cap
            if key not in step.shared:
                step.shared[key] = self._plan(key, step, queries, pages)
            return step.shared[key].run(queries[:, 0], pages.view.unbind(1)).flatten(1)

        return attend

    def _plan(
        self,
        key: tuple[int, int, float, float],
        step: Step,
        queries: torch.Tensor,
        pages: LayerPages,
    ) -> Any:
        """Decoding uses the prefill kernel too, so that a position's phase does not choose one."""
        (kind, column, scale, cap), block = key, self._layout.block
        if key not in self._wrappers:  # Only its FA2 kernels obey the settings for splits.
            self._wrappers[key] = self._new_wrapper(self._workspace, "HND", backend="fa2")
        rule, (_, tables, per_block) = self._layout.kinds[kind].rule, step.batch.kinds[kind]
        own = [PageTable(held[column::per_block], lead, gap) for held, lead, gap in tables]
        requests = paged_requests(rule, block, step.batch.spans, own)
        self._wrappers[key].plan(
            **{name: torch.tensor(v, dtype=torch.int32) for name, v in vars(requests).items()},
            num_qo_heads=queries.shape[2],
            num_kv_heads=pages.view.shape[2],
            head_dim_qk=queries.shape[3],
            page_size=block,
            causal=True,
            sm_scale=scale,
            window_left=rule.size - 1 if isinstance(rule, Window) else -1,
            logits_soft_cap=cap or None,
            q_data_type=queries.dtype,
            kv_data_type=queries.dtype,
            disable_split_kv=True,
        )
        return self._wrappers[key]
