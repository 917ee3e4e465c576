"""The files that rows name, and copies of them without metadata.

Compressed data is copied, not re-encoded: Pillow and the server's FFmpeg decode JPEG differently.
"""

import hashlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
from PIL import ExifTags, Image

SUBFOLDER = "temporal-id"
READ_ERRORS = (OSError, av.FFmpegError, Image.DecompressionBombError, SyntaxError, struct.error)

_EXIF_PREFIX = b"Exif\0\0"
# Excludes byte stuffing, restart markers and padding, which occur within a scan.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_COLOR_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
_PNG_CHUNKS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT gAMA cHRM sRGB iCCP cICP sBIT".split()
_WEBP_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP")


class Upload(NamedTuple):
    """`name` is a hash of the content, so equal names never collide and an edit is a new job."""

    path: Path
    name: str
    is_image: bool

    @property
    def server_path(self) -> str:
        return f"{SUBFOLDER}/{self.name}"


def find_upload(cell: str, directory: Path, is_image: bool) -> Upload:
    """Validate and hash a file. An error message completes the sentence 'X is "cell", …'."""
    path = directory / cell.strip('"').replace("\\", "/")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_image:
            with Image.open(path) as image:
                image.load()
        else:
            av.open(path).close()
    except FileNotFoundError:
        raise ValueError(f"but there is no {path}.") from None
    except READ_ERRORS as error:
        raise ValueError(f"which cannot be read: {error}.") from error
    return Upload(path, digest[:32] + re.sub(r"[^.a-z0-9]", "", path.suffix.lower()), is_image)


def copy_without_metadata(upload: Upload, destination: Path) -> None:
    """Write the upload's pixels, samples, color profile and orientation, and nothing else."""
    if not upload.is_image and destination.suffix != ".gif":
        _remux_streams(upload.path, destination)
        return
    data = upload.path.read_bytes()
    if data.startswith(b"\xff\xd8"):
        data = b"".join(_filter_jpeg(data))
    elif data[8:12] == b"WEBP":
        chunks = b"".join(_filter_webp(data))
        data = b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WEBP" + chunks
    elif data.startswith(b"GIF8"):
        data = b"".join(_filter_gif(data))
    elif not data.startswith(b"BM"):  # BMP has no metadata.
        # Loaders detect the format from the content, so the file's suffix may stay.
        data = b"".join(_filter_png(data if data[1:4] == b"PNG" else _convert_to_png(upload.path)))
    destination.write_bytes(data)


def _reduce_exif(data: bytes) -> bytes:
    """Return an EXIF block, without its prefix, that has only the orientation of `data`."""
    original, reduced = Image.Exif(), Image.Exif()
    # Pillow raises SyntaxError for a malformed block, which loaders ignore.
    with suppress(SyntaxError):
        original.load(data)
    reduced[ExifTags.Base.Orientation] = original.get(ExifTags.Base.Orientation, 1)
    return reduced.tobytes().removeprefix(_EXIF_PREFIX)


def _filter_jpeg(data: bytes) -> Iterator[bytes]:
    """Stop at the first image's end: phones append previews and videos with their own tags."""
    yield data[:2]
    offset = 2
    while match := _JPEG_MARKER.search(data, offset):
        yield data[offset : match.start()]
        if (marker := match[0][1]) == 0xD9:
            break
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        payload = data[match.end() + 2 : offset]
        if marker == 0xE1 and payload.startswith(_EXIF_PREFIX):
            payload = _EXIF_PREFIX + _reduce_exif(payload)
        elif marker >= 0xE0 and not (marker < 0xF0 and payload.startswith(_JPEG_COLOR_SEGMENTS)):
            continue
        yield match[0] + struct.pack(">H", len(payload) + 2) + payload
    else:
        yield data[offset:]
    yield b"\xff\xd9"


def _filter_png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    offset, name = 8, b""
    while name != b"IEND" and offset < len(data):
        size, name = struct.unpack_from(">I4s", data, offset)
        payload, offset = data[offset + 8 : offset + 8 + size], offset + 12 + size
        if name in (*_PNG_CHUNKS, b"eXIf"):
            chunk = name + (_reduce_exif(payload) if name == b"eXIf" else payload)
            yield struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


def _filter_webp(data: bytes) -> Iterator[bytes]:
    offset, end = 12, 8 + int.from_bytes(data[4:8], "little")
    while offset < end:
        name, size = struct.unpack_from("<4sI", data, offset)
        payload, offset = data[offset + 8 : offset + 8 + size], offset + 8 + size + size % 2
        if name == b"EXIF":
            payload = _reduce_exif(payload)
        elif name == b"VP8X":
            payload = bytes([payload[0] & ~0x04]) + payload[1:]  # Clears the XMP flag.
        if name in (*_WEBP_CHUNKS, b"EXIF"):
            yield struct.pack("<4sI", name, len(payload)) + payload + b"\0" * (len(payload) % 2)


def _filter_gif(data: bytes) -> Iterator[bytes]:
    """Keep images and their graphic control extensions, which hold timing and transparency."""

    def get_palette_size(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    offset = 13 + get_palette_size(data[10])
    yield data[:offset]
    while data[offset : offset + 1] in (b",", b"!"):
        start, is_image = offset, data.startswith(b",", offset)
        offset += 11 + get_palette_size(data[offset + 9]) if is_image else 2
        while offset < len(data) and data[offset]:
            offset += 1 + data[offset]
        offset += 1
        # FFmpeg splits frames at extensions, so the others become blank comments.
        yield data[start:offset] if is_image or data[start + 1] == 0xF9 else b"!\xfe\1 \0"
    yield b";"


def _convert_to_png(path: Path) -> bytes:
    """Decode with FFmpeg, as Load Image does, and encode as PNG, or as APNG if animated."""
    buffer = io.BytesIO()
    with av.open(path) as source:
        frames = source.decode(video=0)
        first, second = next(frames), next(frames, None)
        with av.open(buffer, "w", format="apng") as output:
            stream = output.add_stream("apng", width=first.width, height=first.height)
            has_alpha = any(component.is_alpha for component in first.format.components)
            if first.format.name in {
                format.name for format in stream.codec_context.codec.video_formats or ()
            }:
                stream.codec_context.pix_fmt = first.format.name
            elif first.format.is_rgb and first.format.components[0].bits <= 8:
                stream.codec_context.pix_fmt = "rgba" if has_alpha else "rgb24"
            else:
                stream.codec_context.pix_fmt = "rgba64be" if has_alpha else "rgb48be"
            for index, frame in enumerate(filter(None, chain([first, second], frames))):
                frame.pts, frame.time_base = (
                    index,
                    stream.codec_context.time_base or frame.time_base,
                )
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
    return buffer.getvalue()


def _remux_streams(path: Path, destination: Path) -> None:
    """Drop tags, cover art, and the data and subtitle tracks in which cameras record GPS."""
    with av.open(path) as source, av.open(destination, "w") as output:
        copies = {}
        for stream in source.streams:
            is_media = isinstance(stream, av.VideoStream | av.AudioStream) and stream.codec_context
            if is_media and av.stream.Disposition.attached_pic not in stream.disposition:
                copy = copies[stream.index] = output.add_stream_from_template(stream, opaque=True)
                copy.disposition, copy.time_base = stream.disposition, stream.time_base
        for packet in source.demux():
            if packet.size and packet.stream_index in copies:
                packet.stream = copies[packet.stream_index]
                output.mux(packet)
