"""StreamingLLM as the paper has it, one token at a time, over a Llama of `transformers`.

The cache holds keys before rotation. It drops the oldest key that is no sink, and every step
rotates what is left by its place in the cache.
"""

import torch
from transformers.models.llama.modeling_llama import rotate_half


@torch.no_grad()
def streaming_logits(model, tokens, window, sinks):
    body, size = model.model, model.config.head_dim
    caches = [[] for _ in body.layers]
    rows = []
    for token in tokens:
        x = body.embed_tokens(torch.tensor(token))
        for layer, cache in zip(body.layers, caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            query, *entry = (project(normed).view(-1, size) for project in projections)
            cache.append(torch.stack(entry).repeat_interleave(attention.num_key_value_groups, 1))
            if len(cache) > window:
                del cache[sinks]
            keys, values = torch.stack(cache, 2)
            cos, sin = body.rotary_emb(x, torch.arange(len(cache))[None])
            keys = keys * cos + rotate_half(keys) * sin
            query = query * cos[0, -1] + rotate_half(query) * sin[0, -1]
            weights = (torch.einsum("hd,hkd->hk", query, keys) * attention.scaling).softmax(-1)
            x = x + attention.o_proj(torch.einsum("hk,hkd->hd", weights, values).flatten())
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        rows.append(model.lm_head(body.norm(x)))
    return torch.stack(rows).numpy()
