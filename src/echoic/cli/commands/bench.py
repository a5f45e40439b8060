"""`echoic bench`."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.display import note, print_table
from echoic.cli.options import INTEGERS, engine_options
from echoic.cli.trace import replay_trace
from echoic.inputs.text_files import read_records

if TYPE_CHECKING:
    from echoic.llm import LLM
    from echoic.measure.limits import Limits
    from echoic.measure.speed import Timing

POSITIVE = click.IntRange(min=1)


@click.command()
@partial(engine_options, required=False)
@click.option("--prefill", type=INTEGERS, help="Prompt lengths.  [default: 512,2048]")
@click.option("--depth", type=INTEGERS, help="Depths to decode at.  [default: 0,2048]")
@click.option("--batch", type=INTEGERS, help="Streams that decode together.  [default: 16]")
@click.option("--output-tokens", type=click.IntRange(min=2), help="For each stream.  [default: 64]")
@click.option("--repeats", type=POSITIVE, help="Rates are of the best one.  [default: 3]")
@click.option("--dataset", type=click.Path(path_type=Path), help="JSONL workload to run instead.")
@click.option(
    "--concurrency", type=POSITIVE, help="Requests of --dataset in flight.  [default: all]"
)
@click.option("--num-requests", type=POSITIVE, help="Run only the first requests of the file.")
@click.option("--trace", type=click.Path(path_type=Path), help="Mooncake trace to replay instead.")
@click.option("--pool-sizes", type=INTEGERS, help="For --trace, in tokens.  [default: a range]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def bench(
    model: str | None,
    settings: dict[str, Any],
    dataset: Path | None,
    concurrency: int | None,
    num_requests: int | None,
    trace: Path | None,
    pool_sizes: list[int] | None,
    as_json: bool,
    **synthetic: Any,
) -> None:
    """Measure MODEL's speed, beside the limits of this machine; or size a cache for a --trace."""
    if trace:
        if dataset or concurrency or any(synthetic.values()):
            raise click.UsageError("--trace goes only with --pool-sizes, --num-requests and --json")
        replay_trace(trace, pool_sizes, num_requests, model, settings, as_json)
        return
    if model is None or pool_sizes:
        raise click.UsageError(
            "--pool-sizes needs --trace" if model else "Missing argument 'MODEL'."
        )
    if dataset and any(synthetic.values()):
        flag = next(name for name, value in synthetic.items() if value).replace("_", "-")
        raise click.UsageError(f"--{flag} does not apply to --dataset")
    if not dataset and (concurrency or num_requests):
        raise click.UsageError("--concurrency and --num-requests need --dataset")
    for name, least in (("prefill", 1), ("depth", 0), ("batch", 1)):
        if min(synthetic[name] or [least]) < least:
            raise click.UsageError(f"--{name} must be at least {least}")

    from echoic.llm import LLM, client_of
    from echoic.measure.limits import Limits, peak_memory
    from echoic.measure.workload import Task, run_workload

    tasks = read_records(dataset, Task.from_fields)[:num_requests] if dataset else []
    started = perf_counter()
    with LLM(model, **settings) as llm:
        report = {
            "model": model,
            "kernels": llm.kernels,
            "threads": llm.num_threads,
            "weights": client_of(llm).info.weights,
            "weight_bytes": client_of(llm).info.cost.weight_bytes,
            "load_seconds": perf_counter() - started,
            "load_peak_memory_bytes": peak_memory(),
        }
        _warm_up(llm)
        workload = run_workload(llm, tasks, concurrency) if tasks else None
        timings = [] if tasks else _time_all(llm, **synthetic)
        report["peak_memory_bytes"] = peak_memory()  # Before the bandwidth test adds its buffer.
        limits = Limits.measure(llm)
    report["limits"] = asdict(limits)
    if workload:
        report["workload"] = workload.summary(limits)
    else:
        report["results"] = [_describe(timing, limits) for timing in timings]
    print(json.dumps(report, indent=2)) if as_json else _print_report(report)


def _warm_up(llm: "LLM") -> None:
    from echoic.measure import source_speed, speed

    if llm.is_encoder_decoder:
        source_speed.time_encode(llm, source_speed.usual_length(llm), 1)
    else:
        speed.time_prefill(llm, min(16, llm.max_seq_len), 1)


def _time_all(
    llm: "LLM",
    prefill: list[int] | None,
    depth: list[int] | None,
    batch: list[int] | None,
    output_tokens: int | None,
    repeats: int | None,
) -> list["Timing"]:
    from echoic.measure import source_speed, speed

    tokens, repeats = output_tokens or 64, repeats or 3
    if llm.is_encoder_decoder:  # The lengths are then those of the encoder's input.
        time_first, time_decode = source_speed.time_encode, source_speed.time_decode
        usual = source_speed.usual_length(llm)
        lengths, depths = [usual], [0]
    else:
        time_first, time_decode, usual = speed.time_prefill, speed.time_decode, speed.SHALLOW
        lengths = [length for length in (512, 2048) if length <= llm.max_seq_len]
        depths = [length for length in (0, 2048) if length + tokens <= llm.max_seq_len]
    if not (prefill or depth or batch):
        prefill, depth, batch = lengths, depths, [16]
        if not llm.is_encoder_decoder and len(prefill + depth) < 4:
            note(f"leaving out lengths past the context of {llm.max_seq_len}")
    return [
        *(time_first(llm, length, repeats) for length in prefill or ()),
        *(time_decode(llm, length or usual, 1, tokens, repeats) for length in depth or ()),
        *(time_decode(llm, usual, streams, tokens, repeats) for streams in batch or ()),
    ]


def _describe(timing: "Timing", limits: "Limits") -> dict[str, Any]:
    from echoic.measure.workload import distribution

    least, limit = limits.least_seconds(timing.work) if timing.work else (None, None)
    wait = "time_to_first_token_ms" if timing.steps == 1 else "time_per_token_ms"
    return {
        "name": timing.name,
        "tokens_per_second": timing.tokens_per_second,
        wait: distribution([seconds / timing.steps for seconds in timing.seconds]),
        "limit": limit,
        "share_of_limit": least and least / min(timing.seconds),
    }


def _print_report(report: dict[str, Any]) -> None:
    limits = report["limits"]
    print(
        f"{report['model']}: {report['weight_bytes'] / 1e6:,.0f} MB in {report['weights']}, "
        f"loaded in {report['load_seconds']:.2f} s\n"
        f"{report['kernels']} kernels on {report['threads']} threads; "
        f"peak memory {report['peak_memory_bytes'] / 1e6:,.0f} MB\n"
        f"limits: {limits['bandwidth'] / 1e9:.1f} GB/s, {limits['fma'] / 1e9:,.0f} GFLOP/s of FMA, "
        f"{limits['weight_operations'] / 1e9:,.0f} Gop/s on these weights\n"
    )
    if "workload" in report:
        return _print_workload(report["workload"])
    rows: list[list[str]] = [
        ["", "tokens/s", "first token ms", "ms per token", "share", "of the limit"]
    ]
    for result in report["results"]:
        waits = [result.get(key) for key in ("time_to_first_token_ms", "time_per_token_ms")]
        rows.append(
            [
                result["name"],
                f"{result['tokens_per_second']:,.1f}",
                *(f"{wait['p50']:.1f}" if wait else "" for wait in waits),
                f"{result['share_of_limit']:.0%}" if result["limit"] else "",
                result["limit"] or "",
            ]
        )
    return print_table(rows, "<>>>><")


def _print_workload(summary: dict[str, Any]) -> None:
    count = summary["requests"]
    print(
        f"{count} request{'s' * (count != 1)} in {summary['seconds']:.2f} s: "
        f"{summary['requests_per_second']:.2f} requests/s, "
        f"{summary['output_tokens_per_second']:,.1f} output tokens/s, "
        f"{summary['share_of_limit']:.0%} of the limit\n"
        f"hit rate: {summary['hit_rate']:.1%} of {summary['prompt_tokens']:,} prompt tokens\n"
    )
    rows = [["ms", *summary["latency_ms"]]]
    for key in ("time_to_first_token_ms", "time_per_token_ms", "latency_ms"):
        if summary[key]:
            name = key.removesuffix("_ms").replace("_", " ")
            rows.append([name, *(f"{value:,.1f}" for value in summary[key].values())])
    print_table(rows, "<" + ">" * (len(rows[0]) - 1))
