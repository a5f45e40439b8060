"""`echoic eval`."""

import json
from pathlib import Path
from typing import Any

import click

from echoic.cli.options import engine_options
from echoic.inputs.text_files import read_records, read_text

_OWN_FLAGS = {"perplexity": ("context",), "gsm8k": ("shots", "max_tokens"), "wer": ("language",)}


@click.command("eval")
@engine_options
@click.argument("task", type=click.Choice(list(_OWN_FLAGS)))
@click.option(
    "--data",
    required=True,
    type=click.Path(path_type=Path),
    help="A text; for gsm8k, JSONL with `question` and `answer`; for wer, TSV of file and text.",
)
@click.option(
    "--limit", type=click.IntRange(min=1), help="Only the first tokens, problems or files."
)
@click.option(
    "--context", type=click.IntRange(min=2), help="Tokens in a piece of the text.  [default: 2048]"
)
@click.option(
    "--shots", type=click.IntRange(min=0), help="Show the file's last problems as examples."
)
@click.option("--max-tokens", type=click.IntRange(min=1), help="For an answer.  [default: 256]")
@click.option("--language", help="Of the recordings.  [default: detected]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the replies.")
def evaluate(
    model: str,
    settings: dict[str, Any],
    task: str,
    data: Path,
    limit: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure MODEL's perplexity on a text, its accuracy on GSM8K, or its word error rate."""
    for name, value in flags.items():
        if value is not None and name not in _OWN_FLAGS[task]:
            raise click.UsageError(f"--{name.replace('_', '-')} does not apply to {task}")

    from echoic import LLM
    from echoic.measure import tasks

    if task == "perplexity":
        text = read_text(data)
        with LLM(model, **settings) as llm:
            context = flags["context"] or min(2048, llm.max_seq_len)
            result = tasks.perplexity(llm, text, context, limit, progress=True)
    elif task == "wer":
        from echoic.measure.word_errors import parse_references, word_error_rate

        references = parse_references(read_text(data), data)[:limit]
        with LLM(model, **settings) as llm:
            result = word_error_rate(llm, references, language=flags["language"])
    else:
        problems = read_records(data, tasks.Problem.from_fields)
        asked = len(problems) - (flags["shots"] or 0)
        if asked < 1:
            raise click.UsageError(f"--shots leaves none of the {len(problems)} problems to ask")
        with LLM(model, **settings) as llm:
            length = flags["max_tokens"] or 256
            result = tasks.gsm8k(
                llm, problems[:asked][:limit], problems[asked:], length, progress=True
            )
    if as_json:
        print(json.dumps({"model": model, "task": task} | result, indent=2))
        return
    for name, value in result.items():
        if isinstance(value, int | float):
            print(f"{name.replace('_', ' ')}: {round(value, 4)}")
