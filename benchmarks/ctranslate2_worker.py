"""Times faster-whisper or CTranslate2's T5, in the peers' environment."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import ctranslate2
from faster_whisper import BatchedInferencePipeline, WhisperModel

from cells import serve
from report import timed

kind, folder, precision, threads, workers, cases = sys.argv[1:]
workers, cases = int(workers), json.loads(cases)
threads = int(threads) // workers


def whisper_round():
    def hear(engine, paths):
        def one(path):
            return list(engine.transcribe(path, beam_size=1, temperature=0)[0])

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(one, paths))

    engines = {"": model, "batched ": BatchedInferencePipeline(model)}
    return {
        name + case: timed(hear, engine, paths)
        for name, engine in engines.items()
        for case, paths in cases.items()
    }


def t5_round():
    return {
        case: timed(
            model.translate_batch,
            inputs,
            beam_size=1,
            min_decoding_length=length,
            max_decoding_length=length,
            max_batch_size=-(-len(inputs) // workers),
        )
        for case, (inputs, length) in cases.items()
    }


if kind == "whisper":
    model = WhisperModel(folder, compute_type=precision, cpu_threads=threads, num_workers=workers)
    serve(whisper_round)
else:
    model = ctranslate2.Translator(
        folder, compute_type=precision, intra_threads=threads, inter_threads=workers
    )
    serve(t5_round)
