"""FlashInfer's paged prefill as its documentation describes it, in plain PyTorch."""

from itertools import pairwise

import torch

__version__ = "double"
calls = []
"""The name and the arguments of each."""


def _recorded(method):
    def record(self, *arguments, **keywords):
        calls.append((method.__name__, arguments, keywords))
        return method(self, *arguments, **keywords)

    return record


class BatchPrefillWithPagedKVCacheWrapper:
    @_recorded
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"):
        assert float_workspace_buffer.dtype == torch.uint8
        assert kv_layout in ("NHD", "HND")
        self.layout, self.backend, self.requests = kv_layout, backend, None

    @_recorded
    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal=False,
        sm_scale=None,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type=torch.float16,
        kv_data_type=None,
        disable_split_kv=False,
    ):
        indices = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        assert all(part.dtype == torch.int32 and part.ndim == 1 for part in indices)
        rows, bounds, pages, lasts = (part.tolist() for part in indices)
        assert rows[0] == bounds[0] == 0
        assert bounds[-1] == len(pages)
        assert num_qo_heads % num_kv_heads == 0
        assert q_data_type in (torch.float16, torch.bfloat16)
        assert self.backend == "fa2" or not disable_split_kv
        self.requests = []
        for (first, end), (start, stop), last in zip(
            pairwise(rows), pairwise(bounds), lasts, strict=True
        ):
            assert 1 <= last <= page_size
            length = (stop - start - 1) * page_size + last
            assert 0 < end - first <= length
            self.requests.append((first, end, pages[start:stop], length))
        self.query_shape = rows[-1], num_qo_heads, head_dim_qk
        self.page_shape = page_size, num_kv_heads, head_dim_qk
        self.dtypes = q_data_type, kv_data_type or q_data_type
        self.causal, self.window_left, self.cap = causal, window_left, logits_soft_cap
        self.scale = head_dim_qk**-0.5 if sm_scale is None else sm_scale

    @_recorded
    def run(self, q, paged_kv_cache):
        caches = [x.transpose(1, 2) if self.layout == "HND" else x for x in paged_kv_cache]
        assert q.shape == self.query_shape
        assert all(x.shape[1:] == self.page_shape and x.stride(-1) == 1 for x in caches)
        assert all((q.dtype, x.dtype) == self.dtypes for x in caches)
        out, sharing = torch.empty_like(q), q.shape[1] // self.page_shape[1]
        for first, end, pages, length in self.requests:
            assert all(0 <= page < len(caches[0]) for page in pages)
            keys, values = (
                x[pages].flatten(0, 1)[:length].double().repeat_interleave(sharing, 1)
                for x in caches
            )
            scores = torch.einsum("qhd,khd->hqk", q[first:end].double(), keys) * self.scale
            if self.cap:
                scores = self.cap * torch.tanh(scores / self.cap)
            places = torch.arange(length, device=q.device)
            behind = places[first - end :, None] - places  # The queries are the last positions.
            hidden = (behind < 0) & self.causal
            if self.window_left >= 0:
                hidden |= behind > self.window_left
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[first:end] = torch.einsum("hqk,khd->qhd", weights, values)
        return out
