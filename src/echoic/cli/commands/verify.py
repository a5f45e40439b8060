"""`echoic verify`."""

from typing import Any

import click

from echoic.cli.display import print_table
from echoic.cli.options import engine_options, lora_option
from echoic.lora import LoRARequest


@click.command()
@engine_options
@lora_option
def verify(model: str, settings: dict[str, Any], lora: LoRARequest | None) -> int:
    """Check that hits, chunks, batches and preemption change no bit of MODEL's output."""
    from tqdm import tqdm

    from echoic.measure.verify import verify as run_checks

    running = run_checks(model, lora_request=lora, **settings)
    checks = list(tqdm(running, unit=" checks", disable=None, leave=False))
    rows: list[tuple[object, ...]] = [
        ("run", "requests", "what happened", "numbers", "differing", "")
    ]
    for check in checks:
        verdict = "ok" if check.passed else "FAILED" if check.happened else "DID NOT HAPPEN"
        counts = (f"{check.compared:,}", f"{check.differing:,}")
        rows.append((check.name, check.requests, check.evidence, *counts, verdict))
    print_table(rows, "<><>><")
    failed = sum(not check.passed for check in checks)
    print(
        f"\n{failed} of {len(checks)} runs failed."
        if failed
        else "\nEvery bit equals the cold runs'."
    )
    return 1 if failed else 0
