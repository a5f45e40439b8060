"""Reading audio, and cutting it into windows."""

import os
import struct
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from echoic import RequestError
from echoic.inputs.audio.samples import RATE, read_audio
from echoic.speech.windows import cut_windows, leading_pause

from support.speech import babble, encoded, samples_of

SIZE = 30 * RATE


def loudest_hertz(source):
    samples = samples_of(source)
    assert abs(len(samples) - 16_000) < 1_500
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 8_000),
        ("wav", "pcm_u8", 16_000),
        ("flac", "flac", 44_100),
        ("mp3", "libmp3lame", 44_100),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
        ("mp4", "aac", 22_050),
        ("eac3", "eac3", 48_000),
        ("wv", "wavpack", 44_100),
    ],
)
def test_containers_rates_and_channels(container, codec, rate):  # Known faults: misheard audio.
    tone = 0.5 * np.sin(2 * np.pi * 440 / rate * np.arange(rate), dtype=np.float32)
    stereo = np.stack([0 * tone, tone])
    for source in (
        encoded(stereo, rate, container, codec),
        (stereo, rate),
        ((stereo.T * 9999).astype(np.int16), rate),
    ):
        assert loudest_hertz(source) == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("aiff", "pcm_s16be"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("webm", "libopus"),
        ("mp4", "aac"),
    ],
)
def test_a_truncated_file_is_an_error(container, codec):
    data = encoded(babble(5), RATE, container, codec)
    assert len(samples_of(data)) == pytest.approx(5 * RATE, abs=2048)
    with pytest.raises(RequestError, match=r"truncated|damaged"):
        samples_of(data[: len(data) // 2])


def test_files_as_people_have_them(tmp_path):
    wav, mp3 = encoded(babble(2), RATE), encoded(babble(2), RATE, "mp3", "libmp3lame")
    size = wav.index(b"data") + 4
    piped = wav[:4] + b"\xff" * 4 + wav[8:size] + b"\xff" * 4 + wav[size + 4 :]
    misnamed = tmp_path / os.fsdecode(b"caf\xe9: a.mp3")
    misnamed.write_bytes(wav)
    for variant in (piped, misnamed, wav + b"LIST\x04\0\0\0INFO"):
        assert np.array_equal(samples_of(variant), samples_of(wav))
    assert np.array_equal(samples_of(mp3 + b"TAG" + bytes(125)), samples_of(mp3))


def test_a_wav_file_of_64_bit_sizes():
    wav = encoded(babble(2), RATE)
    size = wav.index(b"data") + 4
    sizes = b"ds64" + struct.pack("<IQQQI", 28, len(wav) + 28, 4 * RATE, 2 * RATE, 0)
    unknown = b"\xff" * 4
    rf64 = b"RF64" + unknown + b"WAVE" + sizes + wav[12:size] + unknown + wav[size + 4 :]
    assert np.array_equal(samples_of(rf64), samples_of(wav))
    with pytest.raises(RequestError, match="truncated: 9,000 bytes"):
        samples_of(rf64[:-9000])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [(20, 0x1234, "codec"), (22, 65, "65 channels"), (24, 500, "500 Hz")],
)
def test_a_header_that_cannot_be_followed_is_named(place, value, message):
    wav = bytearray(encoded(babble(1), RATE))
    struct.pack_into("<H", wav, place, value)
    with pytest.raises(RequestError, match=message):
        samples_of(wav)


def test_joined_streams_may_change_their_rate():
    parts = [encoded(babble(2), rate, "adts", "aac") for rate in (RATE, 2 * RATE)]
    assert len(samples_of(b"".join(parts))) == pytest.approx(3 * RATE, abs=4000)


def test_a_long_file_is_never_held_whole(tmp_path):  # Known fault: hours exhaust the memory.
    path = tmp_path / "long.wav"
    path.write_bytes(encoded(np.tile(babble(60), 30), RATE))
    tracemalloc.start()
    try:
        heard = sum(len(window.samples) for window in cut_windows(read_audio(path, "it"), SIZE))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert heard == 1800 * RATE
    assert peak < path.stat().st_size / 2


def test_windows_meet_in_pauses_however_the_audio_arrives():
    sound = np.tile(np.r_[babble(6.5), np.zeros(RATE // 2, np.float32)], 15)
    whole, in_pieces = (list(cut_windows(np.array_split(sound, n), SIZE)) for n in (1, 333))
    assert [w.start for w in whole] == [w.start for w in in_pieces]
    assert np.array_equal(np.concatenate([window.samples for window in whole]), sound)
    assert len(whole) == 4
    for before, after in pairwise(whole):
        assert len(before.samples) <= SIZE
        assert not sound[after.start - 800 : after.start + 800].any()


@pytest.mark.parametrize("level", [0, 1e-4, 0.3])
def test_steady_sound_is_left_out(level):
    noise = (level * np.random.default_rng(0).standard_normal(40 * RATE)).astype(np.float32)
    hum = (level * np.sin(np.arange(40 * RATE) * 0.02)).astype(np.float32)
    assert not list(cut_windows([noise, hum, noise[:777]], SIZE))
    windows = list(cut_windows([noise, babble(5), hum, babble(5, 1), noise], SIZE))
    assert [round(window.start / RATE + 0.3) for window in windows] == [40, 85]
    assert all(5 <= len(window.samples) / RATE < 6.5 for window in windows)


def test_a_word_starts_after_the_pause_that_it_was_given():
    word = np.r_[np.zeros(RATE, np.float32), babble(0.1) * 9]
    assert leading_pause(word) == 0.9 * RATE
    assert leading_pause(word[::-1]) == 0


def understated(data, share):
    start = data.index(b"data") + 8
    size = int((len(data) - start) * share) // 2 * 2
    sizes = struct.pack("<I", start - 8 + size), struct.pack("<I", size)
    return data[:4] + sizes[0] + data[8 : start - 4] + sizes[1] + data[start:]


ID3 = b"ID3\4\0\0\0\0\1\0" + bytes(128)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: understated(data, 0.25),
        lambda data: understated(data, 0),
        lambda data: ID3 + data,
        lambda data: ID3 + understated(data, 0.5),
        lambda data: data + b"LIST" + struct.pack("<I", 4004) + b"adtl" + b"\1" * 4000,
        lambda data: data + ID3 + b"\1" * 4000,
        lambda data: data + bytes(4000),
    ],
)
def test_a_wav_is_heard_whole_and_no_further(change):
    data = encoded(babble(2, 1), RATE)
    assert np.array_equal(samples_of(change(data)), samples_of(data))
