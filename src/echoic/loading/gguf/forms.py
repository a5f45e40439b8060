"""How a family lies in a GGUF file: its keys, its tensors' names, and what conversion changed."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from echoic.loading.raw_config import RawConfig

_NOTHING: Mapping[str, Any] = MappingProxyType({})

YARN_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
"""A file with it is refused, unless its family lists it among its `keys`."""

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers.#.input_layernorm": "blk.#.attn_norm",
    "layers.#.self_attn.q_proj": "blk.#.attn_q",
    "layers.#.self_attn.k_proj": "blk.#.attn_k",
    "layers.#.self_attn.v_proj": "blk.#.attn_v",
    "layers.#.self_attn.o_proj": "blk.#.attn_output",
    "layers.#.self_attn.q_norm": "blk.#.attn_q_norm",
    "layers.#.self_attn.k_norm": "blk.#.attn_k_norm",
    "layers.#.post_attention_layernorm": "blk.#.ffn_norm",
}
"""From the Hub's names, where `#` is a number. A second number picks a matrix of a stack, and
several names stand for their rows end to end. `.weight` and `.bias` are left out."""


def mlp_names(place: str, ending: str = "") -> dict[str, str]:
    return {f"layers.#.{place}{n}_proj": f"blk.#.ffn_{n}{ending}" for n in ("gate", "up", "down")}


NAMES |= mlp_names("mlp.")


class TowerForm(NamedTuple):
    """A vision tower in an `mmproj` file."""

    architecture: str
    """Of the text model."""
    projector: str
    """Its `clip.projector_type`."""
    tokens: Mapping[str, str]
    """Keys of config.json, with the text of their tokens. Without the first, no tower fits."""
    config: Callable[[RawConfig], tuple[dict[str, Any], dict[str, Any]]]
    """From the keys under `clip.vision.`: more of config.json, and the preprocessor's options."""
    names: Mapping[str, str]


class GgufForm(NamedTuple):
    architecture: str
    """Or several, with spaces between them."""
    keys: Mapping[str, str] = _NOTHING
    """Keys of config.json beyond the usual ones, with those under the architecture's name."""
    config: Callable[[RawConfig], Mapping[str, Any]] = lambda keys: {}
    """Those that take more than a new name. Beside the file's keys it gets `rope.scaling`, as in
    config.json; `rope.divisors`; and `tensors.in_some_layers`, the names that others lack."""
    names: Mapping[str, str] = _NOTHING
    """Beyond `NAMES`."""
    interleaved: bool = False
    """In each head of queries and keys, rows i and i + size/2 have become 2i and 2i + 1."""
    norm_offset: float = 0.0
    """What has been added to the norms' weights."""
    model_type: str = ""
    """That of the text alone, if the family needs a tower."""
