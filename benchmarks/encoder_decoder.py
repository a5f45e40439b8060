"""Times Whisper beside faster-whisper and T5 beside CTranslate2, and weighs a long recording."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import tokenizers

from echoic import LLM, SamplingParams
from echoic.inputs.audio.samples import RATE, read_audio
from echoic.measure.word_errors import parse_references, word_error_rate

import peers
from cells import OUTPUT_TOKENS, Worker
from report import cpu_name, judged, publish, table, timed

WHISPERS = ("openai/whisper-tiny", "openai/whisper-base")
T5 = "google/flan-t5-small"
PRECISIONS = {"float32": None, "int8": "int8"}
ROUNDS = 3


def race(kind, model, precision, llm, cases, run_case):
    """The best seconds for each case: echoic's, and the peer's at its best setting."""
    script, threads = Path(__file__).with_name("ctranslate2_worker.py"), llm.num_threads
    command = (peers.BIN / "python", script, kind, peers.for_ctranslate2(model), precision, threads)
    workers = [
        Worker("CTranslate2", count, [*command, count, json.dumps(cases)], peers.ENV)
        for count in {1, threads}
    ]
    own, theirs = [], []
    for _ in range(ROUNDS):
        own.append({case: cold(llm, run_case, case) for case in cases})
        theirs += [worker.run_round() for worker in workers]
    for worker in workers:
        worker.close()
    return [{case: min(run[case] for run in runs) for case in runs[0]} for runs in (own, theirs)]


def cold(llm, function, *arguments):
    llm.reset_prefix_cache()
    return timed(function, *arguments)


def whisper_rows(model, precision, references, recording):
    clips = [str(path) for path, _ in references]
    cases = {"one clip": clips[:1], f"{len(clips)} clips": clips, "recording": [str(recording)]}
    with LLM(model, quantization=PRECISIONS[precision]) as llm:

        def hear(case):
            llm.transcribe(cases[case], temperature=0, use_tqdm=False)

        own, peer = race("whisper", model, precision, llm, cases, hear)
    return [
        (
            f"{Path(model).name}, {precision}",
            case,
            *(f"{seconds:.2f}" for seconds in (own[case], peer[case], peer[f"batched {case}"])),
            judged(peer[case] / own[case], 1.3),
        )
        for case in cases
    ]


def reuse_row(model, precision, references):
    with LLM(model, quantization=PRECISIONS[precision]) as llm:

        def first_token(task):
            prefix = f"<|startoftranscript|><|en|><|{task}|><|notimestamps|>"
            request = {"prompt": prefix, "multi_modal_data": {"audio": references[0][0]}}
            llm.generate(request, SamplingParams(max_tokens=1))

        pairs = [
            (cold(llm, first_token, "transcribe"), timed(first_token, "translate"))
            for _ in range(3 * ROUNDS)
        ]
        wer = word_error_rate(llm, references, use_tqdm=False)["wer"]
    first, again = map(min, zip(*pairs, strict=True))
    times = f"{first * 1000:.0f}", f"{again * 1000:.1f}", judged(first / again, 10)
    return f"{Path(model).name}, {precision}", f"{wer:.1%}", *times


def t5_rows(precision):
    names = tokenizers.Tokenizer.from_file(str(peers.for_ctranslate2(T5) / "tokenizer.json"))
    inputs = {
        f"{streams} at once": [random.choices(range(3, 32000), k=128) for _ in range(streams)]
        for streams in (1, 16)
    }
    cases = {
        case: ([list(map(names.id_to_token, tokens)) for tokens in batch], OUTPUT_TOKENS)
        for case, batch in inputs.items()
    }
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    with LLM(T5, quantization=PRECISIONS[precision]) as llm:
        own, peer = race(
            "t5",
            T5,
            precision,
            llm,
            cases,
            lambda c: llm.generate(inputs[c], params, use_tqdm=False),
        )
    name = f"{Path(T5).name}, {precision}"
    return [
        (
            name,
            case,
            f"{own[case]:.2f}",
            f"{peer[case]:.2f}",
            "",
            judged(peer[case] / own[case], 1.2),
        )
        for case in cases
    ]


def peak_megabytes(recording, minutes):
    """Each repeat has its own volume, so that no window hits the cache."""
    samples = np.concatenate(list(read_audio(recording, "the recording")))
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        with wave.open(file.name, "wb") as sound:
            sound.setparams((1, 2, RATE, 0, "NONE", ""))
            for repeat in range(round(minutes * 60 * RATE / len(samples))):
                sound.writeframes((samples * (30_000 - 100 * repeat)).astype("<i2").tobytes())
        report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        program = f"import echoic; echoic.LLM({WHISPERS[0]!r}).transcribe({file.name!r}); {report}"
        return int(subprocess.check_output([sys.executable, "-c", program])) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "reuse", "memory"])
    parser.add_argument("transcripts", type=Path, help="TSV of clips and their text")
    parser.add_argument("recording", type=Path, help="a few minutes of speech")
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()

    references = parse_references(args.transcripts.read_text(), args.transcripts)
    whispers = [(model, precision) for model in WHISPERS for precision in PRECISIONS]
    if args.part == "speed":
        peers.install()
        rows = [("", "", "echoic", "peer", "its batched pipeline", "ratio to the peer")]
        rows += [row for w in whispers for row in whisper_rows(*w, references, args.recording)]
        rows += [row for precision in PRECISIONS for row in t5_rows(precision)]
        text = f"On {os.cpu_count()} cores of {cpu_name()}.\n\n{table(rows, labels=2)}"
    elif args.part == "reuse":
        heading = ("", "word error rate", "first token, ms", "for another task", "times sooner")
        text = table([heading, *(reuse_row(*whisper, references) for whisper in whispers)])
    else:
        short, long = (peak_megabytes(args.recording, minutes) for minutes in (10, 120))
        text = f"whisper-tiny peaks at {short:.0f} MB for 10 minutes, and {long:.0f} MB for 120."
    publish(f"encoder-decoder {args.part}", text, args.write)


if __name__ == "__main__":
    main()
