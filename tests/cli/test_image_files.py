import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from temporal_id.cli.files import read_image

GREEN = 40, 180, 60
D50 = 0.9642, 1.0, 0.8249
# The D50-adapted XYZ of the red, green and blue primaries.
DISPLAY_P3 = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
ADOBE_RGB = (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)
SRGB_CURVE = 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045


def pack_fixed(values):
    return b"".join(struct.pack(">i", round(65536 * value)) for value in values)


def pack_curve(parameters):
    return struct.pack(">4s4xH2x", b"para", 3 if len(parameters) > 1 else 0) + pack_fixed(
        parameters
    )


def build_profile(color_space, tags, device_class=b"mntr", connection_space=b"XYZ "):
    offset, table = 132 + 12 * len(tags), b""
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    fields = offset, 2, device_class, color_space, connection_space, b"acsp", pack_fixed(D50)
    header = struct.pack(">I4xB3x4s4s4s12x4s28x12s48x", *fields)
    return header + struct.pack(">I", len(tags)) + table + b"".join(tags.values())


def build_rgb_profile(primaries, curve):
    tags = {}
    for channel, xyz in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_fixed(xyz)
        tags[channel + b"TRC"] = pack_curve(curve)
    return build_profile(b"RGB ", tags)


def build_cmyk_profile():
    """Return a profile in which paper is white and solid cyan is the gray of L* = 50."""
    identity = bytes(range(256))
    grid = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    header = struct.pack(">4s4x3Bx", b"mft1", 4, 3, 2) + pack_fixed(np.eye(3).ravel())
    table = header + identity * 4 + grid + identity * 3
    return build_profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")


def read_color(path):
    return (255 * read_image(path)[9, 9]).round().tolist()


P3_PROFILE = build_rgb_profile(DISPLAY_P3, SRGB_CURVE)
LINEAR_GRAY_PROFILE = build_profile(b"GRAY", {b"kTRC": pack_curve([1.0])})


@pytest.mark.parametrize(
    ("name", "mode", "stored", "profile", "expected"),
    [
        ("p3.jpg", "RGB", (89, 177, 77), P3_PROFILE, (*GREEN, 255)),
        ("p3.png", "RGBA", (89, 177, 77, 99), P3_PROFILE, (*GREEN, 99)),
        ("palette.png", "P", (89, 177, 77), P3_PROFILE, (*GREEN, 255)),
        ("adobe.tif", "RGB", (106, 179, 71), build_rgb_profile(ADOBE_RGB, [2.2]), (*GREEN, 255)),
        ("linear.png", "LA", (55, 99), LINEAR_GRAY_PROFILE, (128, 128, 128, 99)),
        ("linear16.png", "I;16", 55 * 257, LINEAR_GRAY_PROFILE, (128, 128, 128, 255)),
        ("print.tif", "CMYK", (255, 0, 0, 0), build_cmyk_profile(), (119, 119, 119, 255)),
        ("stale.jpg", "RGB", GREEN, LINEAR_GRAY_PROFILE, (*GREEN, 255)),
        ("stale.png", "L", 90, P3_PROFILE, (90, 90, 90, 255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_icc_profile_is_converted_to_srgb(tmp_path, name, mode, stored, profile, expected):
    Image.new(mode, (32, 32), stored).save(tmp_path / name, icc_profile=profile)
    assert read_color(tmp_path / name) == pytest.approx(expected, abs=3)


def test_lab_image_is_converted_to_srgb(tmp_path):
    srgb, lab = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    image = ImageCms.profileToProfile(
        Image.new("RGB", (32, 32), GREEN), srgb, lab, outputMode="LAB"
    )
    image.save(tmp_path / "lab.tif")
    assert read_color(tmp_path / "lab.tif") == pytest.approx((*GREEN, 255), abs=3)


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("a.tif", 0.4, "f4"),
        ("a.tif", 26214, "<u2"),
        ("a.tif", 26214, ">u2"),
        ("a.pgm", 26214, "i4"),
    ],
)
def test_high_bit_depth_grayscale_is_scaled(tmp_path, name, value, dtype):
    Image.fromarray(np.full((32, 32), value, dtype)).save(tmp_path / name)
    assert read_color(tmp_path / name) == [102, 102, 102, 255]


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(200, "f4", "from 200 to 200"), (np.nan, "f4", "from nan"), (200, "i4", "32-bit integers")],
)
def test_ambiguous_pixel_range_is_an_error(tmp_path, value, dtype, message):
    Image.fromarray(np.full((32, 32), value, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=rf"a\.tif: .*{message}"):
        read_image(tmp_path / "a.tif")


def test_invalid_icc_profile_is_an_error(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png", icc_profile=P3_PROFILE[:100])
    with pytest.raises(ValueError, match=r"a\.png: Its ICC profile is invalid"):
        read_image(tmp_path / "a.png")
