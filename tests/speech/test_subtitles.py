"""Subtitles that are shaped for reading."""

import pytest

from echoic import ConfigError, Segment, Transcription, Word

from support.commands import echoic
from support.server import thread_server
from support.speech import RATE, babble, encoded


def said(text, timed=True):
    words = [Word(f" {word}", n, n + 1, 1) for n, word in enumerate(text.split())]
    segment = Segment(0, len(words), text, [], words if timed else None, 0, 0, 1, 0)
    return Transcription(text, segments=[segment])


@pytest.mark.parametrize(
    ("limits", "cues"),
    [
        ({}, [(0, 6, "one two three extraordinary 5 6")]),
        ({"max_line_width": 7}, [(0, 6, "one two\nthree\nextraordinary\n5 6")]),
        (
            {"max_line_width": 7, "max_line_count": 2},
            [(0, 3, "one two\nthree"), (3, 6, "extraordinary\n5 6")],
        ),
        ({"max_cue_seconds": 4.5}, [(0, 3, "one two three"), (3, 6, "extraordinary 5 6")]),
    ],
)
def test_cues_keep_their_limits(limits, cues):
    blocks = [f"00:00:0{start}.000 --> 00:00:0{end}.000\n{text}\n\n" for start, end, text in cues]
    result = said("one two three extraordinary 5 6")
    assert result.to_vtt(**limits) == "WEBVTT\n\n" + "".join(blocks)
    numbered = "".join(f"{number}\n{block}" for number, block in enumerate(blocks, 1))
    assert result.to_srt(**limits) == numbered.replace(".", ",")


@pytest.mark.parametrize(
    "cues", [["aa bb cc dd", "ee ff gg hh"], ["aa bb cc dd ee,", "ff gg hh"], ["aa bb cc dd ee ff"]]
)
def test_cues_are_even_and_end_at_punctuation(cues):
    found = said(" ".join(cues)).to_srt(max_line_width=21, max_line_count=1)
    assert found.split("\n")[2::4] == cues


def test_a_cues_lines_are_even():
    assert "\naa bb\ncc dd\n" in said("aa bb cc dd").to_srt(max_line_width=8)


def test_limits_that_cannot_apply_are_refused():
    with pytest.raises(ConfigError, match="word_timestamps"):
        said("a b", timed=False).to_srt(max_line_width=9)
    with pytest.raises(ConfigError, match="needs max_line_width"):
        said("a b").to_srt(max_line_count=2)
    assert "srt or vtt" in echoic("transcribe", "m", "a", "--max-line-width", 9, status=2).stderr


def test_the_command_and_the_route_shape_as_the_api_does(listener, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encoded(babble(2.5, 3), RATE))
    flags = "--format", "srt", "--max-line-width", 4, "--max-cue-seconds", 0.05
    with thread_server(listener) as server:
        result = server.llm.transcribe(path, word_timestamps=True)
        form = {"response_format": "srt", "max_line_width": 4, "max_cue_seconds": 0.05}
        files = {"file": path.read_bytes()}
        routed = server.http.post("/v1/audio/transcriptions", data=form, files=files).text
    expected = result.to_srt(max_line_width=4, max_cue_seconds=0.05)
    assert expected != result.to_srt()
    assert routed == echoic("transcribe", listener, path, *flags).stdout == expected
