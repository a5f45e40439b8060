"""Rotary frequencies. They are computed in decimal arithmetic, which no libm can change."""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext

from echoic.errors import CheckpointError
from echoic.graph.ops import Rope
from echoic.loading.raw_config import RawConfig

_TURN = Decimal("6.283185307179586476925286766559")
_LENGTH_DEPENDENT = ("dynamic", "longrope", "su")

_Scaling = Callable[[list[Decimal], RawConfig], tuple[list[Decimal], Decimal]]
"""From the plain frequencies and the RoPE settings: the scaled ones, and an amplitude."""


def rope_settings(config: RawConfig) -> RawConfig:
    """The RoPE settings in one section, from either of the two spellings."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    newer = config.section("rope_parameters")
    return section.with_defaults(
        rope_type=section.get("type") or "default",
        rope_theta=newer.get("rope_theta") or config.get("rope_theta"),
        partial_rotary_factor=config.get("partial_rotary_factor"),
        original_max_position_embeddings=config.get("original_max_position_embeddings")
        or config.get("max_position_embeddings"),
        max_position_embeddings=config.get("max_position_embeddings"),
    )


def make_rope(settings: RawConfig, head_size: int) -> Rope:
    if (kind := settings.get("rope_type")) in _LENGTH_DEPENDENT:
        raise CheckpointError(
            f"{kind!r} RoPE is unsupported: it depends on a sequence's total length, "
            "so equal tokens would not give equal keys"
        )
    scale = settings.choice("rope_type", _SCALINGS)
    settings.expect(partial_rotary_factor=1, mrope_section=None)
    with localcontext(Context(prec=30)):
        ratio = (_decimal(settings, "rope_theta").ln() * -2 / head_size).exp()
        frequencies, amplitude = scale([ratio**pair for pair in range(head_size // 2)], settings)
        return Rope(tuple(map(float, frequencies)), float(amplitude))


def context_length(settings: RawConfig) -> int:
    """YaRN is often switched on in a config whose own length stays as it was."""
    length = settings.size("max_position_embeddings", most=2**30 - 1)
    if settings.get("rope_type") != "yarn":
        return length
    stretched = settings.size("original_max_position_embeddings") * settings.positive("factor", 1)
    return max(length, min(int(stretched), 2**30 - 1))


def _decimal(settings: RawConfig, key: str, default: float | None = None) -> Decimal:
    return Decimal(settings.positive(key, default))


def _clamp(value: Decimal) -> Decimal:
    return min(max(value, Decimal(0)), Decimal(1))


def _linear(plain: list[Decimal], settings: RawConfig) -> tuple[list[Decimal], Decimal]:
    return [frequency / _decimal(settings, "factor") for frequency in plain], Decimal(1)


def _llama3(plain: list[Decimal], settings: RawConfig) -> tuple[list[Decimal], Decimal]:
    factor = _decimal(settings, "factor")
    low, high = _decimal(settings, "low_freq_factor"), _decimal(settings, "high_freq_factor")
    length = settings.size("original_max_position_embeddings")
    scaled = []
    for frequency in plain:
        turns = length * frequency / _TURN
        kept = _clamp((turns - low) / (high - low)) if high > low else Decimal(turns >= low)
        scaled.append(frequency * (kept + (1 - kept) / factor))
    return scaled, Decimal(1)


def _yarn(plain: list[Decimal], settings: RawConfig) -> tuple[list[Decimal], Decimal]:
    length = settings.size("original_max_position_embeddings")
    factor = _decimal(settings, "factor", settings.number("max_position_embeddings") / length)
    base = _decimal(settings, "rope_theta")

    def pair_with(turns: Decimal) -> Decimal:
        return len(plain) * (length / (turns * _TURN)).ln() / base.ln()

    low = pair_with(_decimal(settings, "beta_fast", 32))
    high = pair_with(_decimal(settings, "beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(2 * len(plain) - 1))
    scaled = []
    for pair, frequency in enumerate(plain):
        stretched = _clamp((pair - low) / (high - low or Decimal("0.001")))
        scaled.append(frequency * (1 - stretched + stretched / factor))

    def growth(weight: float) -> Decimal:
        return 1 + Decimal(weight) * factor.ln() / 10 if factor > 1 else Decimal(1)

    if settings.get("attention_factor") is not None:
        return scaled, _decimal(settings, "attention_factor")
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return scaled, growth(settings.number("mscale")) / growth(settings.number("mscale_all_dim"))
    return scaled, growth(1)


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda plain, settings: (plain, Decimal(1)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
