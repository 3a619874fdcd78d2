"""Where media may come from, and how large they may be once decoded."""

import io
import os
import re
from collections.abc import Callable
from typing import Literal
from urllib.parse import unquote, urlsplit

import pybase64
import soundfile
from PIL import Image

Allowed = Literal["any", "inline"] | tuple[str, ...]
"""The policy's `[limits] media`."""

MAX_ITEMS = 1024
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_REQUEST_PIXELS = 4 * MAX_IMAGE_PIXELS
MAX_VIDEO_PIXELS = 2**31
MAX_FETCHED_BYTES = 2**30
MAX_AUDIO_SECONDS = 4 * 3600
MAX_AUDIO_SAMPLES = 2**29

_PORTS = {"http": 80, "https": 443}
# JPEG and MP3 start with a slash in base64. Anything else that does is a path.
_BASE64 = re.compile(r"(?:/9j/|/[/+]|[A-Za-z0-9+])[A-Za-z0-9+/]*={0,2}")
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\]")
# FFmpeg would open the files and URLs that these list.
_PLAYLIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:#EXTM3U|ffconcat|<|v=0)")
_HEAD = 4096
_MAX_URL = 16384


class MediaError(ValueError):
    """The message is for the client, and never quotes the source."""


def check_source(source: str, allowed: Allowed) -> None:
    """Raise unless the policy allows this data URL, base64 text, URL or path. `Intake` checks symlinks."""
    if allowed == "any" or source.startswith("data:") or _BASE64.fullmatch(source[:_HEAD]):
        return
    if allowed == "inline":
        raise MediaError("this server takes media only inline, as data URLs or base64")
    if len(source) > _MAX_URL or not any(_is_under(source, prefix) for prefix in allowed):
        raise MediaError("this server takes media only inline, or from the URL prefixes that it allows")


class Intake:
    """Reads the media of one request, and counts them against its limits."""

    def __init__(self, allowed: Allowed, download: Callable[[str, str], bytes]) -> None:
        """`download` takes a kind and a URL, and must pass every redirect through `check_source`."""
        self._allowed, self._download = allowed, download
        self._pixels = self._fetched = 0

    def take(self, kind: str, source: object) -> object:
        """Check an image, a video or audio. Return a source from which only the checked bytes can be read."""
        if isinstance(source, Image.Image):
            self._count(source)
        elif isinstance(source, bytes):
            self._measure(kind, source)
        elif isinstance(source, str):
            return self._take_text(kind, source)
        return source

    def _take_text(self, kind: str, source: str) -> str:
        check_source(source, self._allowed)
        if source.startswith("data:"):
            self._measure(kind, _decode(source.partition(",")[2]))
            return source
        if source.startswith(("http://", "https://")):
            data = self._download(kind, source)
            self._fetched += len(data)
            if self._fetched > MAX_FETCHED_BYTES:
                raise MediaError(f"a request may fetch at most {MAX_FETCHED_BYTES} bytes of media")
            self._measure(kind, data)
            source = pybase64.b64encode_as_string(data)
        elif path := self._local_file(source):
            self._measure(kind, path)
            return source
        else:
            self._measure(kind, _decode(source))
        # Bare base64 could be taken for a path.
        return f"data:{kind}/octet-stream;base64,{source}"

    def _local_file(self, source: str) -> str | None:
        """Only a regular file: a device or a pipe never ends."""
        if len(source) > _HEAD or self._allowed == "inline":
            return None
        path = _path(source)
        if self._allowed != "any":
            folders = [os.path.realpath(_path(url)) for url in self._allowed if url.startswith("file:")]
            if not any(os.path.commonpath([os.path.realpath(path), folder]) == folder for folder in folders):
                return None
        return path if os.path.isfile(path) else None

    def _measure(self, kind: str, data: bytes | str) -> None:
        """Read no more than the header of these bytes, or of the file at this path."""
        try:
            with io.BytesIO(data) if isinstance(data, bytes) else open(data, "rb") as file:
                if kind != "image":
                    check_recording(file)
                    return
                with Image.open(file) as image:
                    self._count(image)
        except MediaError:
            raise
        except Image.DecompressionBombError:
            raise _too_many_pixels() from None
        except Exception:  # each of Pillow's parsers has errors of its own
            raise _unreadable() from None

    def _count(self, image: Image.Image) -> None:
        if image.format == "EPS":  # a program, which Pillow would run
            raise _unreadable()
        pixels = image.width * image.height
        self._pixels += pixels
        if pixels > MAX_IMAGE_PIXELS or self._pixels > MAX_REQUEST_PIXELS:
            raise _too_many_pixels()


def check_recording(file: io.BufferedIOBase) -> None:
    """Refuse a playlist, and audio that says it is too long."""
    if _PLAYLIST.match(file.read(_HEAD)):
        raise MediaError("a playlist is not allowed: send the media themselves")
    file.seek(0)
    try:
        info = soundfile.info(file)
    except soundfile.SoundFileError:
        return  # a container that only FFmpeg reads
    if info.duration > MAX_AUDIO_SECONDS or info.frames * info.channels > MAX_AUDIO_SAMPLES:
        raise MediaError(
            f"audio may have at most {MAX_AUDIO_SECONDS} seconds and {MAX_AUDIO_SAMPLES} samples"
        )


def check_frames(count: int, height: int, width: int) -> None:
    """For the frames of a video that are about to be decoded."""
    if height * width > MAX_IMAGE_PIXELS or count * height * width > MAX_VIDEO_PIXELS:
        raise MediaError(
            f"a video may have at most {MAX_IMAGE_PIXELS} pixels in a frame, "
            f"and {MAX_VIDEO_PIXELS} in the frames that are sampled"
        )


def _is_under(source: str, prefix: str) -> bool:
    url, base = _parts("file://" + source if source.startswith("/") else source), _parts(prefix)
    if url is None or base is None:
        return False
    if base[-1] == "":
        base.pop()
    return url[: len(base)] == base


def _parts(url: str) -> list[object] | None:
    """Scheme, host, port and path segments. None for a URL that two parsers might read differently."""
    try:
        parts = urlsplit(url)
        port = parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return None
    # An origin behind a proxy may decode twice.
    decoded = unquote(unquote(parts.path))
    climbs = any(segment.partition(";")[0].strip() == ".." for segment in decoded.split("/"))
    if climbs or "@" in parts.netloc or _AMBIGUOUS.search(url + decoded):
        return None
    return [parts.scheme, parts.hostname, port, *map(unquote, parts.path.split("/"))]


def _path(source: str) -> str:
    return unquote(urlsplit(source).path) if source.startswith("file://") else source


def _decode(text: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise _unreadable() from None


def _unreadable() -> MediaError:
    # One message, so that it does not tell which files exist.
    return MediaError("an item is not a URL, a file or base64 of media that this server can read")


def _too_many_pixels() -> MediaError:
    return MediaError(
        f"an image may have at most {MAX_IMAGE_PIXELS} pixels, and a request's images {MAX_REQUEST_PIXELS}"
    )
