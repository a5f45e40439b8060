"""Whisper's own weights on real speech."""

import numpy as np
import pytest
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from echoic import LLM
from echoic.inputs.audio.samples import RATE
from echoic.measure.word_errors import count_errors, normalize, parse_references, word_error_rate
from echoic.speech.decoding import Requests

from support.data import data_file, downloaded
from support.speech import encoded, real_speech, samples_of

TINY = "openai/whisper-tiny"
CLIP = "1089-134686-0000.flac"


@pytest.fixture(scope="module")
def llm():
    with LLM(downloaded(TINY)) as llm:
        yield llm


def hiss(seconds, level, seed=0):
    noise = np.random.default_rng(seed).standard_normal(int(seconds * RATE))
    return (level * noise).astype(np.float32)


@pytest.mark.parametrize("name", [TINY, "openai/whisper-base"])
@pytest.mark.slow
def test_word_error_rates(make_llm, name):
    table = data_file("speech/transcripts.tsv")
    references = parse_references(table.read_text(), table)
    clips, texts = [samples_of(path) for path, _ in references], [text for _, text in references]
    processor = AutoProcessor.from_pretrained(downloaded(name))
    features = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    said = AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(features, language="en")
    expected = count_errors(texts, processor.batch_decode(said, skip_special_tokens=True))["wer"]

    llm = make_llm(name)
    assert word_error_rate(llm, references)["wer"] <= expected + 0.01
    assert (
        word_error_rate(make_llm(name, quantization="int8"), references)["wer"] <= expected + 0.02
    )
    gaps = [hiss((0.3, 1, 0.5, 6, 2)[n % 5], (0, 0.002, 0.02)[n % 3], n) for n in range(len(clips))]
    joined = np.concatenate([part for pair in zip(clips, gaps, strict=True) for part in pair])
    errors = count_errors([" ".join(texts)], [llm.transcribe((joined, RATE)).text])
    assert errors["wer"] <= expected + 0.03


def test_no_word_is_lost_or_doubled_at_an_edge(llm):
    sentence = real_speech("jfk.flac")
    heard = normalize(llm.transcribe((np.tile(sentence, 9), RATE)).text)
    assert heard.split() == normalize(llm.transcribe((sentence, RATE)).text).split() * 9


def test_a_prompt_over_three_windows(llm, monkeypatch):  # Known fault: a misspelt marker.
    sent, run = [], Requests.run
    monkeypatch.setattr(Requests, "run", lambda self, spec: sent.append(spec) or run(self, spec))
    prompt, sound = "The shuttle's crew: Kalpana Chawla.", real_speech("long/columbia.flac")
    text = llm.transcribe((sound[: 65 * RATE], RATE), prompt=prompt).text.lower()
    tokenizer = AutoProcessor.from_pretrained(TINY).tokenizer
    tokenizer.set_prefix_tokens(language="en", task="transcribe", predict_timestamps=True)
    expected = [*tokenizer.get_prompt_ids(prompt), *tokenizer.prefix_tokens]
    attempts = [spec.prompt for spec in sent if spec.rules]
    assert len(attempts) >= 3
    assert all(attempt == expected for attempt in attempts)
    assert all(words in text for words in ("fellow americans", "rick husband", "humanity"))


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 8_000),
        ("flac", "flac", 44_100),
        ("mp3", "libmp3lame", 44_100),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
        ("ipod", "aac", 48_000),
    ],
)
def test_any_file_says_the_same(llm, tmp_path, container, codec, rate):  # Known faults.
    sound = real_speech("jfk.flac")
    resampled = np.fft.irfft(np.fft.rfft(sound), 11 * rate).astype(np.float32) * (rate / RATE)
    path = tmp_path / "wrong name.wav"
    path.write_bytes(encoded(np.stack([0 * resampled, resampled]), rate, container, codec))
    result = llm.transcribe(path)
    assert result.duration == pytest.approx(11, abs=0.1)
    assert count_errors([llm.transcribe((sound, RATE)).text], [result.text])["wer"] < 0.1


def test_silence_has_no_text(llm):  # Known fault: a sign-off out of nothing.
    swelling = hiss(30, 0.02) * (1.1 + np.sin(np.arange(30 * RATE, dtype=np.float32) / 5000))
    for sound in (hiss(0.1, 0), hiss(30, 0), hiss(30, 1e-3), swelling):
        result = llm.transcribe((sound, RATE))
        assert (result.text, result.segments, result.language) == ("", [], None)
    late = llm.transcribe((np.r_[hiss(40, 1e-3), real_speech(CLIP)], RATE))
    assert late.text.startswith("He hoped there would be stew")
    assert 39 < late.segments[0].start < 41


@pytest.mark.parametrize("language", ["de", "fr", "zh"])
def test_languages_are_detected_after_a_silence(llm, language):
    sound = np.r_[hiss(35, 0), real_speech(f"other_languages/{language}.wav")], RATE
    assert llm.transcribe(sound).language == language
    assert "the" in normalize(llm.transcribe(sound, task="translate").text).split()


def test_word_times(llm):
    words = llm.transcribe(data_file("speech/jfk.flac"), word_timestamps=True).words
    starts = {normalize(word.word): word.start for word in words}  # Of each word's last use.
    expected = {"fellow": 1.34, "americans": 1.68, "ask": 8.26, "can": 9.22, "country": 10.08}
    assert {word: starts[word] for word in expected} == pytest.approx(expected, abs=0.1)
    assert 3 < words[5].start < 3.5  # After a pause of a second.
