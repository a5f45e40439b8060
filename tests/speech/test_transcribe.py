"""`transcribe` on random weights."""

import json
from concurrent.futures import CancelledError
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor
from transformers.generation import WhisperTimeStampLogitsProcessor

from echoic import EchoicError, RequestError, SamplingParams, Segment, Transcription
from echoic.engine.multimodal.attention_capture import AttentionCapture
from echoic.inputs.audio.samples import RATE
from echoic.speech.alignment import split_words, token_starts
from echoic.speech.decoding import Requests, WindowDecoder
from echoic.speech.options import TranscribeOptions
from echoic.speech.timestamps import Span, TimestampRules, split_spans
from echoic.speech.windows import Window

from support import speech
from support.commands import echoic
from support.speech import END, QUICK, START, ZERO, babble, encoded, save_listener


@pytest.fixture
def llm(make_llm, listener):
    return make_llm(listener)


@pytest.fixture
def vocabulary(llm):
    return llm._transcriber({})._listener.vocabulary


@pytest.fixture
def sent(monkeypatch):
    """The decoder's prompt in each attempt at a window."""
    prompts, run = [], Requests.run

    def record(self, spec):
        prompts.extend([spec.prompt] if spec.rules else [])
        return run(self, spec)

    monkeypatch.setattr(Requests, "run", record)
    return prompts


def encoder_passes(llm):
    return llm.get_stats()[-1]["numEncodedTiles"]


def test_a_result_depends_on_its_recording_alone(make_llm, listener, llm):
    options = {"word_timestamps": True, "temperature": [0.5, 1], "no_speech_threshold": None}
    sounds = [(babble(seconds, seed), RATE) for seconds, seed in ((7, 0), (1, 1), (1, 1), (4, 2))]
    cold = make_llm(listener, kv_cache_config={"enable_block_reuse": False})
    expected = [cold.transcribe(sound, **options) for sound in sounds]
    assert all(result.words for result in expected)
    assert llm.transcribe(sounds, **options) == expected
    assert encoder_passes(llm) < encoder_passes(cold) / 3
    tight = make_llm(listener, max_num_tokens=3, kv_cache_config={"max_tokens": 320})
    assert tight.transcribe(sounds, **options) == expected
    assert llm.transcribe(sounds[0], seed=5, **options) != expected[0]
    for result in expected:
        times = [time for word in result.words for time in (word.start, word.end)]
        assert [0, *times, result.duration] == sorted([0, *times, result.duration])
        assert "".join(word.word for word in result.words).strip() == result.text


def test_detection_fallback_and_alignment_share_one_encoder_pass(llm, sent):
    sound = babble(0.5), RATE
    result = llm.transcribe(sound, word_timestamps=True, no_speech_threshold=None)
    assert result.words
    assert len(sent) >= 6
    assert encoder_passes(llm) == len(sent) // 6


def test_a_long_recording_takes_no_more_pages_than_a_short_one(make_llm, listener):
    def committed(seconds):
        llm = make_llm(listener, max_seq_len=40)
        llm.transcribe((babble(seconds), RATE), condition_on_previous_text=True, **QUICK)
        return llm._client._loop._engine.scheduler.cache.pool.committed

    assert committed(200) <= committed(20) + 8


def test_prompts(llm, sent):
    sound = babble(7), RATE
    llm.transcribe(sound, language="fr-CA", task="translate", prompt="<|en|>", **QUICK)
    asked = [START, speech.FRENCH, speech.TRANSLATE]
    assert len(sent) > 2
    assert all(prompt == [speech.PREVIOUS, *b" <|en|>", *asked] for prompt in sent)
    sent.clear()
    result = llm.transcribe(sound, language="en", condition_on_previous_text=True, **QUICK)
    assert sent[0] == [START, speech.ENGLISH, speech.TRANSCRIBE]
    assert sent[-1][0] == speech.PREVIOUS
    assert bytes(sent[-1][1:-3]).decode().strip() in result.text


def test_an_english_only_model(make_llm, tmp_path, sent):
    llm = make_llm(save_listener(tmp_path, multilingual=False))
    assert llm.transcribe((babble(1), RATE), **QUICK).language == "en"
    assert sent[0] == [START]
    with pytest.raises(ValueError, match="only English"):
        llm.transcribe((babble(1), RATE), language="fr")


def test_timestamp_rules_equal_transformers(vocabulary):
    config = SimpleNamespace(
        no_timestamps_token_id=speech.NO_TIMES, eos_token_id=END, max_initial_timestamp_index=3
    )
    reference, numbers = WhisperTimeStampLogitsProcessor(config, 1), np.random.default_rng(0)
    for _ in range(60):
        tokens = [START]
        while tokens[-1] != END and len(tokens) < 12 and tokens[-1] < 295:
            logits = numbers.standard_normal(300).astype(np.float32)
            logits[ZERO:] -= numbers.uniform(0, 3)
            logits[vocabulary.suppressed] = logits[END + 1 : ZERO] = -np.inf
            expected = reference(torch.tensor([tokens]), torch.tensor(logits[None]))[0].numpy()
            TimestampRules(vocabulary, 1)(logits, tokens)
            assert np.array_equal(logits, expected)
            tokens.append(int(logits.argmax()))


@pytest.mark.parametrize(
    ("said", "spans", "broke_off"),
    [
        ([ZERO, 65, ZERO + 5, END], [Span(0, 5, [65])], False),
        ([ZERO, 65, ZERO + 5, ZERO + 6, 66, END], [Span(0, 5, [65])], True),
        ([ZERO, 65, ZERO + 5], [Span(0, 5, [65])], True),
        ([ZERO + 1, 65, END], [Span(1, 20, [65])], False),
        ([ZERO, 65, ZERO + 25, END], [Span(0, 20, [65])], False),
        ([ZERO, END], [], False),
    ],
)
def test_spans(vocabulary, said, spans, broke_off):
    assert split_spans(said, vocabulary, 20) == (spans, broke_off)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.every_backend
def test_watched_probabilities_equal_transformers(make_llm, listener, dtype):
    llm, sound, tokens = make_llm(listener, dtype=dtype, max_num_tokens=3), babble(3), [START] * 9
    requests = Requests(llm._transcriber({})._listener, TranscribeOptions())
    capture = AttentionCapture([(1, 0), (2, 2)], 2, 9, 150)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    WindowDecoder(requests, Window(0, sound))._run(tokens, params, capture=capture)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(listener, attn_implementation="eager")
    features = WhisperFeatureExtractor(chunk_length=3)(sound, return_tensors="pt").input_features
    with torch.no_grad():
        found = model(features, decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
    expected = np.stack([found.cross_attentions[n][0, head, 2:] for n, head in capture.heads], 1)
    tolerance = 1e-3 if dtype == "float32" else 0.1
    np.testing.assert_allclose(capture.probabilities, expected, rtol=tolerance)


def test_tokens_start_where_the_heads_turn_to_them():
    probabilities = np.full((4, 1, 100), 1e-4, np.float32)
    for token, (start, end) in enumerate(pairwise([0, 10, 55, 70, 100])):
        probabilities[token, 0, start:end] = 1 / (end - start)
    assert token_starts(probabilities) == [0, 10, 55, 70]


@pytest.mark.parametrize(
    ("text", "language", "words"),
    [
        (' "Né," it\'s - ok !', "en", [' "Né,"', " it's", " - ok !"]),
        ("你好。世", "zh", ["你", "好。", "世"]),
        (" ...", "en", [" ..."]),
    ],
)
def test_words(vocabulary, text, language, words):
    tokens = list(text.encode())
    parts = split_words(tokens, vocabulary.decode, language)
    assert [vocabulary.decode(tokens[whole.start : whole.stop]) for whole, _ in parts] == words


def test_formats_keep_text_as_text():
    result = Transcription(
        segments=[Segment(0.5, 3723.004, " a <b>\n\n--> &", [], None, 0, 0, 0, 0)]
    )
    assert (
        result.to_vtt() == "WEBVTT\n\n00:00:00.500 --> 01:02:03.004\na &lt;b&gt; --&gt; &amp;\n\n"
    )
    assert result.to_srt() == "1\n00:00:00,500 --> 01:02:03,004\na \uff1cb\uff1e --\uff1e &\n\n"


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (b"", {}, "empty"),
        (b"text, not sound", {}, "not audio.*wav, flac"),
        ((np.full(99, np.nan), RATE), {}, "NaN"),
        ("missing.wav", {}, "No such file"),
        (None, {}, "NoneType"),
        ((babble(2), RATE), {"max_duration": 1}, "limit of 1 s"),
        (b"", {"language": "klingon"}, "en, fr"),
        (b"", {"langauge": "en"}, "did you mean 'language'"),
        (b"", {"prompt": "x" * 300}, "301 tokens.*223"),
        (b"", {"temperature": -1}, "at least 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(llm, audio, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        llm.transcribe(audio, **options)
    assert isinstance(caught.value, EchoicError)


def test_a_text_model_cannot_transcribe(make_llm):
    with pytest.raises(ValueError, match="no speech model"):
        make_llm().transcribe(b"")


def test_a_bad_recording_loses_no_other(llm):
    good = babble(1), RATE
    with pytest.raises(RequestError, match="input 1") as caught:
        llm.transcribe([good, b"junk", good], **QUICK)
    first, bad, last = caught.value.outputs
    assert first == last == llm.transcribe(good, **QUICK)
    assert bad.error is caught.value


def test_an_aborted_job_holds_nothing(llm):
    jobs = []
    jobs.append(llm.transcribe_async((babble(600), RATE), on_progress=lambda *_: jobs[0].abort()))
    with pytest.raises(CancelledError):
        jobs[0].result(60)
    assert llm.transcribe((babble(1), RATE), **QUICK).text
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_an_archive(listener, llm, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    (source / "may").mkdir(parents=True)
    for seed, name in enumerate(["a.wav", "a.MP3", "may/b.c.wav"]):
        (source / name).write_bytes(encoded(babble(1, seed), RATE))
    for name in ("bad.wav", "._a.wav", "notes.txt"):
        (source / name).write_text("no sound")
    command = ("transcribe", listener, source, "--output-dir", out, "--temperature", 0)
    command += ("--no-speech-threshold", 1, "--format", "txt", "--format", "json")
    run = echoic(*command, status=1)
    assert "bad.wav is damaged" in run.stderr
    assert "1 .txt" in run.stderr
    written = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert written == {f"{n}.{f}" for n in ("a.wav", "a.MP3", "may/b.c") for f in ("txt", "json")}
    expected = llm.transcribe(source / "may/b.c.wav", **QUICK)
    assert json.loads((out / "may/b.c.json").read_text()) == expected.to_dict()

    (source / "bad.wav").unlink()
    (out / "may/b.c.txt").write_text("corrected")
    (out / "may/b.c.json").unlink()
    assert "skipping 2" in echoic(*command).stderr
    assert (out / "may/b.c.txt").read_text() == "corrected"
    assert (out / "may/b.c.json").exists()
    echoic(*command, "--overwrite")
    assert (out / "may/b.c.txt").read_text() == expected.to_txt()
    printed = echoic("transcribe", listener, source / "may", "--temperature", 0, "--format", "srt")
    assert printed.stdout == expected.to_srt()


def test_eval_wer(listener, tmp_path):
    (tmp_path / "a b.wav").write_bytes(encoded(np.zeros(RATE, np.float32), RATE))
    table = tmp_path / "table.tsv"
    table.write_text('path\ttext\r\n"a b.wav"\tDon\u2019t, stop!\r\n', "utf-16")
    result = json.loads(echoic("eval", listener, "wer", "--data", table, "--json").stdout)
    assert (result["wer"], result["words"], result["deletions"]) == (1, 2, 2)
    table.write_text("a b.wav\tone\nc.wav\ttwo")
    assert "line 2" in echoic("eval", listener, "wer", "--data", table, status=1).stderr


def test_a_result_that_cannot_be_named_loses_no_other(listener, tmp_path):
    (source := tmp_path / "in").mkdir()
    (out := tmp_path / "out").mkdir()
    for stem in ("a" * 251, "b"):
        (source / f"{stem}.wav").write_bytes(encoded(babble(1), RATE))
    command = ("transcribe", listener, source, "--output-dir", out, "--temperature", 0)
    assert "1 of 2 failed" in echoic(*command, "--format", "json", status=1).stderr
    assert [path.name for path in out.iterdir()] == ["b.json"]
