"""Rotary frequencies. They are computed in decimal arithmetic, which no libm can change."""

import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext

from echoic.errors import CheckpointError
from echoic.graph.ops import Rope
from echoic.loading.raw_config import RawConfig

_TURN = Decimal("6.283185307179586476925286766559")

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
    ).replaced(max_seq_len=config.get("max_seq_len"))


def make_rope(settings: RawConfig, head_size: int, *, partial: bool = False) -> Rope:
    """A family that allows a `partial` rotation must put its heads in `partial_order`."""
    if settings.get("rope_type") == "dynamic":
        raise CheckpointError(
            "'dynamic' RoPE is unsupported: it depends on a sequence's total length, "
            "so equal tokens would not give equal keys"
        )
    scale, key = settings.choice("rope_type", _SCALINGS), "partial_rotary_factor"
    settings.expect(mrope_section=None, **{} if partial else {key: 1})
    size = int(head_size * settings.positive(key, 1))
    if size % 2 or not 0 < size <= head_size:
        raise settings.unsupported(key, f"an even share of a head of {head_size}")
    with localcontext(Context(prec=30)):
        ratio = (_decimal(settings, "rope_theta").ln() * -2 / size).exp()
        frequencies, amplitude = scale([ratio**pair for pair in range(size // 2)], settings)
    return Rope((*map(float, frequencies), *[0.0] * ((head_size - size) // 2)), float(amplitude))


def partial_order(rope: Rope) -> list[int]:
    """A checkpoint pairs elements within the rotated start of a head, and `Rope` across it all."""
    half, pairs = len(rope.frequencies), sum(map(bool, rope.frequencies))
    low = [*range(pairs), *range(2 * pairs, half + pairs)]
    return [*low, *range(pairs, 2 * pairs), *range(half + pairs, 2 * half)] * (pairs < half)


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


def _longrope(plain: list[Decimal], settings: RawConfig) -> tuple[list[Decimal], Decimal]:
    """The table is chosen once. A switch within a sequence would change the keys before it."""
    settings.expect(short_mscale=None, long_mscale=None)
    length = settings.size("original_max_position_embeddings")
    most = settings.count("max_position_embeddings")
    key = "long_factor" if settings.count("max_seq_len", most) > length else "short_factor"
    if not isinstance(table := settings.get(key), list) or len(table) != len(plain):
        raise settings.unsupported(key, f"for longrope, a list of {len(plain)} numbers")
    factors = [_decimal(settings.replaced(**{key: factor}), key) for factor in table]
    stretch = max(_decimal(settings, "factor", most / length), Decimal(1))
    usual = (1 + stretch.ln() / Decimal(max(length, 2)).ln()).sqrt()
    scaled = [frequency / factor for frequency, factor in zip(plain, factors, strict=True)]
    return scaled, _decimal(settings, "attention_factor", float(usual))


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda plain, settings: (plain, Decimal(1)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
