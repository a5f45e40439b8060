"""gpt-oss: a learned score in each softmax, short windows, and experts with biases and clamps."""

from dataclasses import replace
from typing import Any, Self

from echoic.graph.ops import Experts, Linear, Op
from echoic.graph.weights import Matrix
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.blocks import ExpertsConfig
from echoic.models.layers.decoder import Decoder, parse_experts, window_rules
from echoic.models.layers.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": _YARN | {"truncate": False},
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_GGUF_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_GGUF_KEYS |= {"sliding_window": "attention.sliding_window"}
_GGUF_NAMES = {
    **mlp_names("mlp.experts.#.", "_exps"),
    "layers.#.mlp.router": "blk.#.ffn_gate_inp",
    "layers.#.self_attn.sinks": "blk.#.attn_sinks.weight",
    "layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    """Older files lack the key for `truncate`."""
    scaling = keys.get("rope.scaling")
    return {"rope_scaling": scaling and {"truncate": False} | scaling, "rope_parameters": None}


class GptOss(Decoder):
    gguf = GgufForm("gpt-oss", _GGUF_KEYS, _from_gguf, _GGUF_NAMES)

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**_DEFAULTS)
        raw.expect(swiglu_limit=7, swiglu_alpha=1.702)
        config = cls.parse_common(raw)
        keys, layers = ("num_local_experts", "intermediate_size"), range(len(config.rules))
        return replace(
            config,
            activation="clamped_gate",
            rules=window_rules(raw, lambda layer: layer % 2 == 0),
            experts=parse_experts(raw, *keys, "softmax_of_chosen", layers),
        )

    def forward(self, weights: Weights) -> Op:
        (x, body, head), config = self.embed(weights), self.experts
        assert config is not None
        for layer, w in self.layers(body):
            sinks = w.tensor("self_attn.sinks", self.heads)
            x += self.attention(x, w, layer, norm=w.norm("input_layernorm"), sink_logits=sinks)
            normed, w = x.normalized(w.norm("post_attention_layernorm")), w.at("mlp.", biased=True)
            router = w.at(precision="full").linear(normed, "router", config.count)
            first, second = zip(*self._experts(w.at("experts."), config), strict=True)
            x = Experts(
                normed, router, first, second, config.top_k, config.routing, self.activation, x
            )
        return Linear(x, head, body.norm("norm"))

    def _experts(self, w: Weights, config: ExpertsConfig) -> list[tuple[Matrix, Matrix]]:
        count, size, width = config.count, self.hidden_size, config.width
        if "0.gate_proj.weight" in w:  # As in GGUF.
            layers = {"gate_proj": width, "up_proj": width}
            places = (w.at(f"{n}.") for n in range(count))
            return [
                (e.matrix(layers, size, gated=True), e.matrix({"down_proj": size}, width))
                for e in places
            ]

        def stack(name: str, order: tuple[int, ...], inputs: int, gated: bool) -> list[Matrix]:
            """Unquantized matrices have a row for each input."""
            if w.checkpoint.scheme == "mxfp4":
                matrices = w.stack(name, count, len(order), inputs)
            else:
                matrices = [
                    own.then("transpose") for own in w.stack(name, count, inputs, len(order))
                ]
            biases = w.stack(f"{name}_bias", count, len(order))
            return [
                Matrix(
                    (matrix.then("rows", order) if gated else matrix,),
                    (bias.then("columns", order),),
                    gated,
                )
                for matrix, bias in zip(matrices, biases, strict=True)
            ]

        alternating = *range(0, 2 * width, 2), *range(1, 2 * width, 2)
        first = stack("gate_up_proj", alternating, size, True)
        return list(zip(first, stack("down_proj", tuple(range(size)), width, False), strict=True))
