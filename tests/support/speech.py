"""A small Whisper with random weights that can transcribe, and sound for it."""

import io

import numpy as np

from echoic.inputs.audio.samples import RATE, read_audio

from support.data import data_file
from support.encoder_decoder import save_model
from support.models import edit_json, save_tokenizer

_SPECIAL = (
    "endoftext startoftranscript en fr translate transcribe startofprev nospeech notimestamps"
)
END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMES, ZERO = range(
    259, 269
)
QUICK = {"temperature": 0, "no_speech_threshold": None}
"""Random weights are unsure of everything."""


def save_listener(folder, multilingual=True):
    """Its windows are 3 s long."""
    save_model("whisper", folder)
    save_tokenizer(folder, None, [f"<|{name}|>" for name in _SPECIAL.split()])
    edit_json(folder / "config.json", decoder_start_token_id=START, eos_token_id=END)
    edit_json(
        folder / "generation_config.json",
        is_multilingual=multilingual,
        eos_token_id=END,
        suppress_tokens=list(range(32)) + list(range(127, 259)),
        alignment_heads=[[1, 0], [2, 2]],
        max_initial_timestamp_index=3,
    )
    return folder


def babble(seconds, seed=0):
    """Noise that rises and falls as speech does."""
    numbers, count = np.random.default_rng(seed), int(seconds * RATE)
    levels = np.repeat(numbers.choice([0.01, 0.05, 0.2], count // 1600 + 1), 1600)[:count]
    return (numbers.standard_normal(count) * levels).astype(np.float32)


def samples_of(source):
    return np.concatenate(list(read_audio(source, "it")))


def real_speech(name):
    return samples_of(data_file(f"speech/{name}"))


def encoded(samples, rate, container="wav", codec="pcm_s16le"):
    import av  # The GPU report's machine may lack it.

    samples = np.atleast_2d(samples)
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        layout = "mono" if len(samples) == 1 else "stereo"
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate = rate
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()
