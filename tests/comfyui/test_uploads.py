"""A batch's uploads have no metadata, and ComfyUI's loaders decode them as the originals."""

from importlib import import_module
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, PngImagePlugin

from temporal_id.cli.batch.uploads import copy_without_metadata, find_upload

LOCATION = "+48.8584+002.2945/"
LOCATION_BYTES = LOCATION.encode()


def copy_upload(path, is_image):
    upload = find_upload(path.name, path.parent, is_image)
    copy_without_metadata(upload, destination := path.with_name(upload.name))
    assert LOCATION_BYTES in path.read_bytes()
    assert LOCATION_BYTES not in destination.read_bytes()
    return destination


@pytest.fixture
def input_directory(comfy):
    directory = Path(import_module("folder_paths").get_input_directory())
    directory.mkdir(exist_ok=True)
    return directory


def create_image(mode, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 40, 4), dtype=np.uint8)
    if mode == "I;16":
        return Image.fromarray(pixels.view(np.uint16)[..., 0].copy())
    return Image.fromarray(pixels).convert(mode)


@pytest.mark.parametrize("orientation", [1, 5, 6])
@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [
        ("jpg", "RGB", {"restart_marker_blocks": 1}),
        ("jpg", "L", {"progressive": True}),
        ("jpg", "CMYK", {}),
        ("mpo", "RGB", {"append_images": [create_image("RGB", 1)], "save_all": True}),
        ("png", "RGBA", {}),
        ("png", "P", {}),
        ("png", "I;16", {}),
        ("png", "RGB", {"append_images": [create_image("RGB", 1)], "save_all": True}),
        ("webp", "RGBA", {}),
        ("webp", "RGB", {"lossless": True}),
        ("webp", "RGB", {"append_images": [create_image("RGB", 1)], "save_all": True}),
        ("tiff", "RGBA", {}),
        ("tiff", "I;16", {}),
        ("gif", "P", {"append_images": [create_image("P", 1)], "save_all": True}),
    ],
)
def test_image_is_unchanged_without_metadata(input_directory, suffix, mode, options, orientation):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = orientation, LOCATION
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: LOCATION_BYTES}
    text.add_text("Location", LOCATION)
    iptc = b"\xff\xed" + (len(LOCATION) + 16).to_bytes(2) + b"Photoshop 3.0\0" + LOCATION_BYTES
    metadata = {"exif": exif.tobytes(), "xmp": LOCATION_BYTES, "comment": LOCATION_BYTES}
    path = input_directory / f"photo.{suffix}"
    create_image(mode).save(path, **metadata, pnginfo=text, extra=iptc, **options)
    if suffix in ("jpg", "png"):
        path.write_bytes(path.read_bytes() + LOCATION_BYTES)

    copy = copy_upload(path, is_image=True)

    loader = import_module("nodes").LoadImage()
    expected = loader.load_image(path.name)
    # The loader's conversion to float rounds little-endian and big-endian samples differently.
    tolerance = 1e-4 if (suffix, mode) == ("tiff", "I;16") else 0
    torch.testing.assert_close(loader.load_image(copy.name), expected, atol=tolerance, rtol=0)
    if suffix == "jpg":
        assert expected[0].shape[1:3] == ((24, 40) if orientation == 1 else (40, 24))
    with Image.open(copy) as image:
        assert set(image.getexif()) <= {ExifTags.Base.Orientation}


def write_media(path, video_codec, audio_codec):
    generator = np.random.default_rng(0)
    with av.open(path, "w") as output:
        output.metadata.update(location=LOCATION, comment=LOCATION)
        if video_codec:
            video = output.add_stream(video_codec, rate=10, width=64, height=32)
            video.set_display_rotation(90)
        audio = output.add_stream(audio_codec, rate=48000, layout="mono")
        audio.metadata["title"] = LOCATION
        for _ in range(6 if video_codec else 0):
            pixels = generator.integers(0, 256, (32, 64, 3), dtype=np.uint8)
            output.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        samples = generator.integers(-9000, 9000, (1, 28000), dtype=np.int16)
        frame = av.AudioFrame.from_ndarray(samples, layout="mono")
        frame.sample_rate, frame.pts = 48000, 0
        output.mux(audio.encode(frame))
        for stream in output.streams:
            output.mux(stream.encode())


@pytest.mark.parametrize(
    ("suffix", "video_codec", "audio_codec"),
    [
        ("mp4", "libx264", "aac"),
        ("mov", "libx264", "pcm_s16le"),
        ("mkv", "libx264", "aac"),
        ("webm", "libvpx-vp9", "libopus"),
    ],
)
def test_video_is_unchanged_without_metadata(input_directory, suffix, video_codec, audio_codec):
    write_media(path := input_directory / f"clip.{suffix}", video_codec, audio_codec)
    copy = copy_upload(path, is_image=False)
    video_class = import_module("comfy_api.latest").InputImpl.VideoFromFile
    expected, actual = (video_class(str(file)).get_components() for file in (path, copy))
    assert expected.images.shape == (6, 64, 32, 3)
    assert torch.equal(actual.images, expected.images)
    assert torch.equal(actual.audio["waveform"], expected.audio["waveform"])
    assert actual.frame_rate == expected.frame_rate


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("m4a", "aac"), ("ogg", "libopus")],
)
def test_audio_is_unchanged_without_metadata(input_directory, suffix, codec):
    write_media(path := input_directory / f"voice.{suffix}", None, codec)
    copy = copy_upload(path, is_image=False)
    load_audio = import_module("comfy_extras.nodes_audio").load
    torch.testing.assert_close(load_audio(str(copy)), load_audio(str(path)), atol=0, rtol=0)


def test_file_that_is_not_media_is_rejected(tmp_path):
    (tmp_path / "clip.mp4").write_text("not a video")
    with pytest.raises(ValueError, match="cannot be read"):
        find_upload("clip.mp4", tmp_path, is_image=False)
