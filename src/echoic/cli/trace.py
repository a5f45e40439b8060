"""`echoic bench --trace`."""

import json
from pathlib import Path
from typing import Any

import click

from echoic.cli.display import print_table
from echoic.inputs.text_files import read_records

_BAR_WIDTH = 40


def replay_trace(
    path: Path,
    sizes: list[int] | None,
    count: int | None,
    model: str | None,
    settings: dict[str, Any],
    as_json: bool,
) -> None:
    from tqdm import tqdm

    from echoic.measure.trace import TRACE_BLOCK, TracedRequest, hit_rate, telling_sizes

    if min(sizes or [TRACE_BLOCK]) < TRACE_BLOCK:
        raise click.UsageError(
            f"a pool must hold one of the trace's blocks of {TRACE_BLOCK} tokens"
        )
    if settings and not model:
        raise click.UsageError("with --trace, the engine's settings only size a MODEL's pages")
    requests = read_records(path, TracedRequest.from_fields)[:count]
    token_bytes = _bytes_per_token(model, settings) if model else None
    pools = [
        {
            "tokens": size,
            "bytes": token_bytes and size * token_bytes,
            "hit_rate": hit_rate(requests, size),
        }
        for size in tqdm(sizes or telling_sizes(requests), unit="pool", disable=None, leave=False)
    ]
    ceiling = hit_rate(requests, None)
    if as_json:
        print(json.dumps({"requests": len(requests), "ceiling": ceiling, "pools": pools}, indent=2))
        return
    rows = [["pool, tokens", "GB" if model else "", "hit rate", "beside the ceiling"]]
    for pool in pools:
        gigabytes = f"{pool['bytes'] / 1e9:,.1f}" if pool["bytes"] else ""
        rows.append([f"{pool['tokens']:,}", gigabytes, *_rate_and_bar(pool["hit_rate"], ceiling)])
    print_table([*rows, ["unlimited", "", *_rate_and_bar(ceiling, ceiling)]], ">>><")


def _rate_and_bar(rate: Any, ceiling: float) -> tuple[str, str]:
    bar = "#" * round(_BAR_WIDTH * rate / (ceiling or 1))
    return f"{rate:.1%}", f"{bar:.<{_BAR_WIDTH}}|"


def _bytes_per_token(model: str, settings: dict[str, Any]) -> int:
    """From the config alone. Windows and states are left out, as they are in the replay."""
    from echoic.config import KvCacheConfig
    from echoic.graph.storage import KV
    from echoic.models.loader import Model

    found = Model(model, settings.get("revision"), dummy=True)
    dtype = found.choose_dtype(settings.get("dtype", "auto"), settings.get("quantization"))
    element, scale = 4 if dtype == "float32" else 2, 0
    if KvCacheConfig.coerce("kv_cache_config", settings.get("kv_cache_config")).dtype == "int8":
        element, scale = 1, 4
    layers = (own for own in found.config.storage if isinstance(own, KV))
    return sum(2 * own.kv_heads * (own.head_size * element + scale) for own in layers)
