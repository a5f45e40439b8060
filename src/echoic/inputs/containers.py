"""Opening audio and video files with FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal

from echoic.errors import EchoicError, RequestError

# Others, such as playlists, can make FFmpeg open further files or addresses.
_SHARED = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,asf"
_FORMATS = {
    "audio": f"{_SHARED},wav,w64,flac,mp3,aac,aiff,caf,au,amr,ac3,eac3,wv",
    "video": f"{_SHARED},gif",
}
_UNREADABLE = {
    "audio": "is damaged or is not audio ({}); "
    "echoic reads wav, flac, mp3, ogg, opus, webm, m4a, mp4, aac and aiff",
    "video": "is not a video that can be read: {}",
}


@contextmanager
def open_stream(
    file: BinaryIO, kind: Literal["audio", "video"], name: str, **options: str
) -> Iterator[Any]:
    """The file's first stream of a kind. What goes wrong while it is read is a `RequestError`."""
    import av

    options["format_whitelist"] = _FORMATS[kind]
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            streams = getattr(container.streams, kind)
            if not streams:
                raise RequestError(f"{name} has no {kind} stream")
            if streams[0].codec_context is None:  # Some versions of PyAV would crash on it.
                raise RequestError(f"{name} has {kind} in a codec that FFmpeg cannot decode")
            yield streams[0]
    except EchoicError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:  # The last two are the file object's.
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"{name} {_UNREADABLE[kind].format(reason)}") from None
