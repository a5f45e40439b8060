"""`echoic generate`."""

import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.display import note, print_stream
from echoic.cli.media import media_options
from echoic.cli.options import engine_options, lora_option, sampling_options, speculating
from echoic.cli.replicas import cluster_options, run_jobs
from echoic.inputs.text_files import Line, read_text

if TYPE_CHECKING:
    from echoic.cluster.settings import ClusterSettings
    from echoic.lora import LoRARequest

DEFAULT_MAX_TOKENS = 256


@click.command()
@engine_options
@sampling_options
@media_options
@lora_option
@cluster_options
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Send the prompt as it is, without the chat template.")
@click.option("--system", help="A system message.")
@click.option(
    "--input", "source", type=click.Path(path_type=Path), help="Requests: JSONL, CSV or Parquet."
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For results: JSONL, or .parquet.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing --output file.")
@click.option("--cache-salt", help="Share cached blocks only under this salt.")
def generate(
    model: str,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    media: dict[str, list[Any]],
    processor_options: dict[str, Any] | None,
    lora: "LoRARequest | None",
    prompt: str | None,
    raw: bool,
    system: str | None,
    source: Path | None,
    output: Path | None,
    overwrite: bool,
    cache_salt: str | None,
    cluster: "ClusterSettings | None",
) -> int:
    """Answer PROMPT, the standard input, or each line of --input."""
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    if source and prompt is not None:
        raise click.UsageError("give either a prompt or --input, not both")
    if cluster and not source:
        raise click.UsageError("--replicas needs --input")
    if not source and prompt in (None, "-"):
        if sys.stdin.isatty() and prompt is None:
            raise click.UsageError("give a prompt, pipe one in, or use --input")
        prompt = read_text(None)
        prompt = prompt if raw else prompt.rstrip("\n")
    if prompt == "":
        raise click.UsageError("the prompt is empty")

    from echoic import LLM, SamplingParams
    from echoic.batch.jobs import Submitter, check_generates

    params = SamplingParams(max_tokens=DEFAULT_MAX_TOKENS).replace(**sampling)
    submitter = partial(
        Submitter,
        params=params,
        raw=raw,
        system=system,
        salt=cache_salt,
        media=media,
        processor_options=processor_options,
    )

    if source or output:
        from echoic.batch import rows
        from echoic.batch.disk_list import DiskList
        from echoic.batch.files import read_table, warning_of_unread
        from echoic.batch.journal import adapter_version, model_version
        from echoic.batch.running import run_job

        given: Iterable[Line] = [(1, {"prompt": prompt})]
        if source:
            given = warning_of_unread(read_table(source, rows.columns()), rows.all_keys())
        with DiskList(given) as lines:
            identity: Any = model, model_version(model, settings), settings, submitter.keywords
            # A job without these keeps the identity that its journal has.
            if lora:
                identity = *identity, adapter_version(lora)
            if any(rows.is_openai_request(fields) for _, fields in lines):
                identity = *identity, sampling
            runner = partial(submitter, lora=lora, flags=sampling)
            run = partial(run_jobs, model, speculating(settings), runner, cluster)
            files: Any = {"source": source, "output": output, "overwrite": overwrite}
            return int(run_job(lines, run, identity, grows=not cluster, **files) > 0)
    with LLM(model, **speculating(settings)) as llm:
        check_generates(llm, lora)
        reply = submitter(llm, lora=lora).submit({"prompt": prompt}, streaming=True)
        print_stream(reply)
    if reply.outputs[0].finish_reason == "length" and "max_tokens" not in sampling:
        note(f"(stopped after {reply.outputs[0].length} tokens; see --max-tokens)")
    return 0
