"""Pictures as people have them. Opening one reads only its header; decoding comes on a miss."""

import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import PIL
from PIL import Image, features

from echoic.errors import RequestError
from echoic.inputs.locations import read_bytes
from echoic.settings.identity import spell

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# Another version may decode or resize the same bytes to other pixels.
DECODERS = f"Pillow {PIL.__version__}, JPEG {features.version('libjpeg_turbo')}"

Colour = tuple[int, int, int]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEIC_BRANDS = re.compile(rb"he[iv][cxms]")
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class InputImage:
    """It keeps its own copy, so that the pixels that are encoded are those that were digested."""

    def __init__(self, source: Any, name: str) -> None:
        self.name = name
        if isinstance(source, np.ndarray):
            source = self._from_array(source)
        self._source: Image.Image | bytes
        if isinstance(source, Image.Image):
            check_pixels(name, *source.size)
            with self._reading():
                self._source = image = source.copy()
                described = (
                    image.mode,
                    image.size,
                    image.getpalette(None),
                    image.info.get("transparency"),
                )
                content = [spell(described).encode(), image.tobytes()]
        else:
            self._source = _tidied(read_bytes(source, name))
            image, content = self._open(self._source), [b"file", self._source]
            check_pixels(name, *image.size)
        self._orientation = _orientation(image)
        self.width, self.height = image.size[:: -1 if self._orientation > 4 else 1]
        digest = hashlib.sha256(f"{DECODERS}, orientation {self._orientation}, ".encode())
        for part in content:
            digest.update(part)
        self.digest = digest.digest()

    def decode(self, background: Colour) -> Image.Image:
        """Upright and in RGB. Of an animation, the first frame."""
        image = self._open(self._source) if isinstance(self._source, bytes) else self._source
        with self._reading():
            image = _to_rgb(image, background)
        return image.transpose(_UPRIGHT[self._orientation]) if self._orientation > 1 else image

    def _from_array(self, array: Any) -> Image.Image:
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise RequestError(
                f"{self.name} must be uint8 with the shape (height, width, 3), "
                f"not {array.dtype} with {array.shape}"
            )
        return Image.fromarray(array)

    def _open(self, data: bytes) -> Image.Image:
        Image.init()
        if data[4:8] == b"ftyp" and _HEIC_BRANDS.search(data[8 : int.from_bytes(data[:4])][:256]):
            raise RequestError(
                f"{self.name} is in HEIC, which echoic cannot read; convert it to JPEG, with "
                "heif-convert, or on a Mac with sips -s format jpeg"
            )
        with self._reading():
            return Image.open(io.BytesIO(data), formats=[f for f in FORMATS if f in Image.OPEN])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PIL.UnidentifiedImageError:
            raise RequestError(
                f"{self.name} is not a picture in one of {', '.join(FORMATS)}"
            ) from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise RequestError(f"{self.name} is past the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:
            raise RequestError(f"{self.name} is damaged: {error}") from None


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"{name} is {width}x{height}, past the limit of {MAX_PIXELS:,} pixels")
    if width * height == 0:
        raise RequestError(f"{name} has no pixels")


def _tidied(data: bytes) -> bytes:
    """A PNG with its EXIF before its pixels, where opening finds it, and without notes or profile.

    Pillow refuses a file if one of those unpacks to more than 1 MB, as an editor's history may.
    """
    if not data.startswith(_PNG_SIGNATURE):
        return data
    view, place, kind = memoryview(data), len(_PNG_SIGNATURE), b""
    kept = [view[:place]]
    while place < len(data) and kind != b"IEND":
        kind, end = data[place + 4 : place + 8], place + 12 + int.from_bytes(view[place:][:4])
        if not kind.isalpha():  # Pillow is the judge of the damage.
            return data
        if kind not in (b"zTXt", b"iTXt", b"iCCP"):
            kept.insert(2 if kind == b"eXIf" else len(kept), view[place:end])
        place = end
    return b"".join(kept)


def _orientation(image: Image.Image) -> int:
    """Read once, for the layout, the digest and the pixels alike. Broken EXIF means upright."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        # Not `getexif`, which decodes a whole PNG. Pillow turns a TIFF upright by itself.
        exif = Image.Exif()
        exif.load(image.info["exif"])
        if exif.get(_ORIENTATION_TAG) in _UPRIGHT:
            return int(exif[_ORIENTATION_TAG])
    return 1


def _to_rgb(image: Image.Image, background: Colour) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255, and so turn most of the picture white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        peak = 65535 if image.mode.startswith("I;16") else values.max()
        white = 1 if image.mode == "F" and peak <= 1 else 255 if peak <= 255 else max(65535, peak)
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas = Image.new("RGBA", image.size, background)
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
