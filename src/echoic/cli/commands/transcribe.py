"""`echoic transcribe`."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from echoic.batch.writing import write_whole
from echoic.cli.archive import Archive, Recording
from echoic.cli.display import note, print_text
from echoic.cli.options import engine_options
from echoic.speech.subtitles import SUBTITLES, CueLimits

if TYPE_CHECKING:
    from echoic.speech.transcription import Transcription

_FORMATS = ("txt", "json", "srt", "vtt")


def _read_formats(context: click.Context, option: click.Parameter, given: list[str]) -> list[str]:
    choice = click.Choice([*_FORMATS, "all"], case_sensitive=False)
    names = [choice.convert(name, option, context) for part in given for name in part.split(",")]
    return list(_FORMATS if "all" in names else dict.fromkeys(names or ["txt"]))


@click.command()
@engine_options
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("--language", help="A code, such as fr.  [default: detected]")
@click.option("--task", type=click.Choice(["transcribe", "translate"]), help="Into English.")
@click.option("--prompt", help="Text in the style wanted, with names as they are spelled.")
@click.option("--word-timestamps", is_flag=True, help="Time each word.")
@click.option("--condition-on-previous-text", is_flag=True, help="Show each window the last text.")
@click.option("--temperature", type=float, multiple=True, help="Repeat it for each fallback.")
@click.option("--beam-size", type=int, help="Search with so many beams at temperature 0.")
@click.option("--seed", type=int, help="For temperatures above 0.  [default: 0]")
@click.option("--compression-ratio-threshold", type=float, help="Above it, text counts as a loop.")
@click.option("--logprob-threshold", type=float, help="Below it, text counts as unsure.")
@click.option("--no-speech-threshold", type=float, help="Above it, such text is dropped.")
@click.option("--max-duration", type=float, help="Refuse recordings of more seconds.")
@click.option("--cache-salt", help="Share cached blocks only under this salt.")
@click.option(
    "--format",
    "formats",
    multiple=True,
    callback=_read_formats,
    help="txt, json, srt, vtt or all. May be repeated.  [default: txt]",
)
@click.option("--max-line-width", type=int, help="Characters in a line of subtitles.")
@click.option("--max-line-count", type=int, help="Lines in a cue.")
@click.option("--max-cue-seconds", type=float, help="How long a cue may stay.")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write files here, in the input's tree, instead of printing.",
)
@click.option("--overwrite", is_flag=True, help="Do again what has its results already.")
def transcribe(
    model: str,
    settings: dict[str, Any],
    paths: list[Path],
    formats: list[str],
    output_dir: Path | None,
    overwrite: bool,
    **flags: Any,
) -> int:
    """Transcribe recordings, or all those in folders. `-` is the standard input."""
    if not output_dir and (len(formats) > 1 or overwrite):
        raise click.UsageError("several formats, and --overwrite, need --output-dir")
    if output_dir and Path("-") in paths:
        raise click.UsageError("the standard input has no name to use in --output-dir; redirect it")
    limits = CueLimits(**{name: flags.pop(name) for name in CueLimits.__dataclass_fields__})
    if limits.needs_words:
        if not set(formats) & set(SUBTITLES):
            raise click.UsageError("limits on lines and cues need --format srt or vtt")
        flags["word_timestamps"] = True
    archive = Archive(paths)
    failures = [f"cannot read {error.filename}: {error.strerror}" for error in archive.unreadable]
    if archive.passed_over:
        counts = ", ".join(f"{count} {kind}" for kind, count in archive.passed_over.most_common(8))
        note(f"passing over files that are not named as audio: {counts}")
    if not archive.recordings:
        raise click.ClickException(failures[0] if failures else "there is no recording in there")

    def wanted(recording: Recording) -> list[str]:
        if not output_dir or overwrite:
            return formats
        # `Path.is_file` raises for a name that is too long, which must fail only its recording.
        return [name for name in formats if not os.path.isfile(recording.result(output_dir, name))]

    due = list(filter(wanted, archive.recordings))
    if finished := len(archive.recordings) - len(due):
        note(f"skipping {finished} that have their results; see --overwrite")
    if output_dir:
        output_dir.mkdir(parents=True, exist_ok=True)
    options = {name: value for name, value in flags.items() if value not in (None, ())}

    from echoic.speech.transcription import written

    for recording, result in _results(model, settings, options, due, in_order=not output_dir):
        if result.error:
            failures.append(str(result.error))
        elif not output_dir:
            _print(result, formats[0], limits, recording.path if len(due) > 1 else None)
        else:
            try:
                for name in wanted(recording):
                    write_whole(recording.result(output_dir, name), written(result, name, limits))
            except OSError as error:
                failures.append(f"cannot write the result of {recording.path}: {error}")
    for failure in failures:
        note(f"error: {' '.join(failure.split())}")
    if failures and len(due) > 1:
        note(f"{len(failures)} of {len(due) + len(archive.unreadable)} failed")
    return 1 if failures else 0


def _results(
    model: str,
    settings: dict[str, Any],
    options: dict[str, Any],
    recordings: list[Recording],
    in_order: bool,
) -> "Iterator[tuple[Recording, Transcription]]":
    from echoic import LLM
    from echoic.speech.options import TranscribeOptions

    TranscribeOptions(**options)  # Before the model loads.
    if not recordings:
        return
    sources = [Path("/dev/stdin") if str(r.path) == "-" else r.path for r in recordings]
    with LLM(model, **settings) as llm:
        early, turn = {}, 0
        for number, result in llm._transcriber(options).as_finished(sources, True):
            early[number if in_order else turn] = recordings[number], result
            while turn in early:
                yield early.pop(turn)
                turn += 1


def _print(result: "Transcription", format: str, limits: CueLimits, path: Path | None) -> None:
    """Among several results, each has its `path`."""
    from echoic.speech.transcription import written

    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    if path and format == "json":
        print_text(json.dumps({"file": str(path)} | result.to_dict(), ensure_ascii=False) + "\n")
    else:
        print_text((f"==> {path} <==\n" if path else "") + written(result, format, limits))
