"""Pictures and videos as people have them, and as they should not."""

import base64
import json
import shutil
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from echoic import CheckpointError, EchoicError, RequestError, SamplingParams
from echoic.inputs.vision.images import InputImage
from echoic.inputs.vision.video import open_video

from support.commands import echoic
from support.data import data_file
from support.families import family_model
from support.models import edit_json
from support.runs import assert_same, exact
from support.vision import VIDEO, picture, prompt, saved

WHITE = (255, 255, 255)


def pixels(source):
    opened = InputImage(source, "it")
    decoded = opened.decode(WHITE)
    assert (decoded.mode, decoded.size) == ("RGB", (opened.width, opened.height))
    return np.asarray(decoded).astype(int)


def chunk(body):
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def png_header(width, height):
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT")
    )


def test_a_png_with_exif_after_its_pixels(tmp_path):
    exif, data = Image.Exif(), saved(picture(), "PNG")
    exif[0x0112] = 6
    (tmp_path / "file").write_bytes(data[:-12] + chunk(b"eXIf" + exif.tobytes()[6:]) + data[-12:])
    for source in (tmp_path / "file", Image.open(tmp_path / "file")):
        assert np.array_equal(pixels(source), np.rot90(picture(), -1))


@pytest.mark.parametrize("head", [b"zTXtkey\0\0", b"iTXtkey\0\1\0\0\0", b"iCCPname\0\0"])
def test_a_png_with_megabytes_of_metadata(head):
    data, large = saved(picture(), "PNG"), chunk(head + zlib.compress(b"a" * 2_000_000))
    assert np.array_equal(pixels(data[:33] + large + data[33:]), picture())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture().save(tmp_path / "file", format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "file")))
    assert upright.shape[0] == (61 if orientation > 4 else 45)
    assert np.array_equal(pixels(tmp_path / "file"), upright)
    assert np.array_equal(pixels(Image.open(tmp_path / "file")), upright)


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\xff"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_broken_exif_is_as_none(exif):  # Known fault: an HTTP 500.
    assert np.array_equal(
        pixels(saved(picture(), "JPEG", exif=exif)), pixels(saved(picture(), "JPEG"))
    )


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("CMYK", (5, 3), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("L", (5, 3), 90), "PNG", (90, 90, 90)),
        (Image.new("1", (5, 3), 1), "BMP", WHITE),
        (Image.new("I;16", (5, 3), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("I;16", (5, 3), 200), "PNG", (1, 1, 1)),
        (Image.new("F", (5, 3), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("RGBA", (5, 3), (0, 0, 0, 0)), "PNG", WHITE),
        (Image.new("LA", (5, 3), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("RGBA", (5, 3), (0, 0, 0, 0)), "GIF", WHITE),
        (Image.new("RGB", (1, 1), (0, 0, 255)), "GIF", (0, 0, 255)),
    ],
    ids=lambda value: getattr(value, "mode", str(value)),
)
def test_modes(image, format, colour):
    assert np.abs(pixels(saved(image, format)) - colour).max() <= 1
    assert np.abs(pixels(image) - colour).max() <= 1


def test_real_files(llm):
    paths = [*data_file("images/formats").iterdir(), *data_file("images/exif").iterdir()]
    for path in paths:
        assert pixels(path).std() > 10, path
        assert llm.generate(prompt("<image>", path), SamplingParams(max_tokens=1)).finished
    upright = pixels(data_file("images/exif/Landscape_1.jpg"))
    for number in (3, 6, 8):
        assert np.abs(pixels(data_file(f"images/exif/Landscape_{number}.jpg")) - upright).mean() < 5


def test_extreme_sizes(llm):  # Known fault: a large photo or a thin strip kills the server.
    for size in ((1, 1), (500, 19), (19, 500), (8000, 6000)):
        source = saved(Image.new("RGB", size, "teal"), "JPEG")
        assert llm.generate(prompt("<image>", source), exact()).outputs[0].length == 6


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 50_000])
def test_the_pixel_limit_comes_before_decoding(llm, monkeypatch, side):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(RequestError, match="limit of 80,000,000 pixels"):
        llm.generate_async(prompt("<image>", png_header(side, side)))


def test_every_way_to_give_a_picture(llm, tmp_path):
    data, path = saved(picture()), tmp_path / "a picture.png"
    path.write_bytes(data)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    parts = [{"type": "image", "image": s} for s in (picture(), np.asarray(picture()), data, path)]
    parts += [
        {"type": "image_url", "image_url": {"url": u}} for u in (url, path.as_uri(), str(path))
    ]
    parts += [{"type": "image_url", "image_url": url}, {"type": "image", "path": str(path)}]
    expected = llm.generate(prompt("user: [<image>]<end>assistant: ", data), exact())
    for output in llm.chat([[{"role": "user", "content": [part]}] for part in parts], exact()):
        assert_same(output, expected)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (prompt("<image>", b"plain text"), "image 0 is not a picture"),
        (prompt("<image>", b""), "not a picture"),
        (prompt("<image>", "no/such/file.png"), "no/such/file.png"),
        (prompt("<image>", "http://localhost/a.png"), "downloads none"),
        (prompt("<image>", 7), "type int"),
        (prompt("<image>", np.zeros((4, 4, 3))), "uint8"),
        (prompt("<image>", Image.new("RGB", (0, 0))), "no pixels"),
        (prompt("<image><image>", picture()), "2 image placeholders.*1 image"),
        (prompt("none", picture()), "0 image placeholders.*1 image"),
        ("<image>", "1 image placeholders.*0 image"),
        (prompt("<image>", picture(), do_resise=True), "'do_resize'"),
        (prompt("<image>", picture(), size=3), "size"),
        (prompt("<image>", picture(), image_std=0), "image_std"),
        (prompt("<image>" * 40, *[picture()] * 40), r"tokens, and the context .* 1024"),
        ({"prompt": "x", "multi_modal_data": {"audio": [b"x"]}}, "audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_at_submission(llm, request_, message):
    with pytest.raises(ValueError, match=message) as caught:
        llm.generate_async(request_)
    assert isinstance(caught.value, EchoicError)


def test_a_file_that_fails_only_when_decoded_harms_no_other_request(llm, cold):
    good = prompt("<image>", picture())
    with pytest.raises(RequestError, match="input 0: image 0 is damaged") as caught:
        llm.generate([prompt("<image>", saved(picture())[:2000]), good], exact())
    assert_same(caught.value.outputs[1], cold.generate(good, exact()))
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_a_text_model_refuses_pictures(make_llm):
    with pytest.raises(RequestError, match="only text"):
        make_llm().chat([{"role": "user", "content": [{"type": "image", "image": picture()}]}])


def write_video(path, frames, codec, pixel_format):
    with av.open(path, "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, pixel_format
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))
    return path


def video_prompt(source, **options):
    return {
        "prompt": "<video>?",
        "multi_modal_data": {"video": [source]},
        "mm_processor_kwargs": options,
    }


def test_a_video_file_equals_its_sampled_frames(make_llm, qwen, tmp_path):
    llm, frames = make_llm(qwen), [picture(seed, 32, 16) for seed in range(30)]
    path = write_video(tmp_path / "lossless.mkv", frames, "ffv1", "bgr0")
    assert_same(
        llm.generate(video_prompt(path), exact()), llm.generate(video_prompt(frames[::5]), exact())
    )
    again = llm.generate(video_prompt(path.read_bytes()), exact())
    assert again.cached_tokens == len(again.prompt_token_ids) - 1
    assert llm.generate(video_prompt(path, fps=4), exact()).cached_tokens == 1
    lossy = write_video(tmp_path / "usual.mp4", frames, "mpeg4", "yuv420p")
    assert llm.generate(video_prompt(lossy, num_frames=4)).prompt_token_ids.count(VIDEO) == 2 * 8


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"plain text", "not a video"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
        ([], "none"),
        ([picture(), picture(0, 9, 9)], "one size"),
    ],
    ids=["text", "playlist", "empty", "sizes"],
)
def test_bad_videos(make_llm, qwen, source, message):
    with pytest.raises(RequestError, match=message):
        make_llm(qwen).generate(video_prompt(source))


def test_a_number_is_no_video():
    with pytest.raises(EchoicError, match="type ndarray"):
        open_video(np.array(1), "it")


def test_old_videos(tmp_path):
    data = write_video(
        tmp_path / "a.avi", [picture(0, 32, 16)] * 3, "mpeg4", "yuv420p"
    ).read_bytes()
    assert b"cafe" in data
    video = open_video(data.replace(b"cafe", "café".encode("latin-1")), "it")
    assert (video.width, video.height, video.frame_count) == (32, 16, 3)
    with pytest.raises(RequestError, match="codec that FFmpeg cannot decode"):
        open_video(data.replace(b"FMP4", b"ZZZZ"), "it")


def test_the_commands_take_pictures(make_llm, qwen, tmp_path):
    path = tmp_path / "a.png"
    picture().save(path)
    parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": "What?"}]
    options = {"max_pixels": 900}
    reply = make_llm(qwen).chat(
        [{"role": "user", "content": parts}],
        SamplingParams(max_tokens=9),
        mm_processor_kwargs=options,
    )
    expected, flags = (
        reply.outputs[0].text,
        ("--max-tokens", 9, "--mm-processor-kwargs", json.dumps(options)),
    )
    assert echoic("generate", qwen, "What?", "--image", path, *flags).stdout == expected + "\n"
    assert echoic("chat", qwen, "--image", path, *flags, input="What?\nAnd?").stdout.startswith(
        expected + "\n"
    )
    assert echoic("chat", qwen, *flags, input=f"/image {path}\nWhat?").stdout == expected + "\n"
    line = json.dumps({"prompt": "What?", "multi_modal_data": {"image": [str(path)]}})
    assert (
        json.loads(echoic("generate", qwen, "--input", "-", *flags, input=line).stdout)["text"]
        == expected
    )
    assert "missing.png" in echoic("generate", qwen, "x", "--image", "missing.png", status=1).stderr


def test_gemma_3_refuses_pictures(make_llm, tmp_path):
    """Known fault: its pictures attend both ways, which no chunk or hit may cut."""
    family_model("gemma3, multimodal").save_pretrained(tmp_path)
    request = {"prompt_token_ids": [1], "multi_modal_data": {"image": picture()}}
    with pytest.raises(RequestError, match="'image', but this model takes only text"):
        make_llm(tmp_path, skip_tokenizer_init=True).generate(request)


@pytest.mark.parametrize("name", ["min_pixels", "max_pixels", "resample"])
def test_a_saved_option_of_the_wrong_type_is_named(make_llm, qwen, tmp_path, name):
    folder = shutil.copytree(qwen, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", **{name: "3"})
    with pytest.raises(CheckpointError, match=f"preprocessor_config.json, {name}"):
        make_llm(folder)


def test_heic_is_refused_by_name():
    with pytest.raises(RequestError, match=r"HEIC.*convert it to JPEG"):
        InputImage(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(99), "the image")
