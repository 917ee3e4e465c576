"""Line charts, rendered as images. Pillow's default font has no Greek, so labels are ASCII."""

import math
from collections.abc import Sequence
from itertools import cycle, groupby
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

# Okabe and Ito's colorblind-safe palette, and then a violet and a gray.
SERIES_COLORS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #000000 #6a1b9a #999999".split()
TEXT_COLOR, GRID_COLOR, REFERENCE_COLOR = "#222222", "#e4e4e4", "#888888"
# Pillow does not antialias lines, so the chart is supersampled by this factor.
SCALE = 2
EM = 14 * SCALE
MIN_BAND_WIDTH = 6 * SCALE


class Series(NamedTuple):
    """A NaN leaves a gap. The points at `marker_indices` get a dot."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    marker_indices: Sequence[int] = ()


class Band(NamedTuple):
    """A shaded range of x values. Bands with the same name share one legend entry."""

    name: str
    start: float
    end: float
    color: str


class _Axis(NamedTuple):
    """Maps values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        fraction = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return self.start + fraction * (self.end - self.start)

    def get_ticks(self) -> list[float]:
        min_step = (self.high - self.low) / 8
        decade = 10 ** math.floor(math.log10(min_step))
        step = next(n * decade for n in (1, 2, 5, 10) if n * decade >= min_step)
        first, last = math.ceil(self.low / step - 1e-6), math.floor(self.high / step + 1e-6)
        return [n * step for n in range(first, last + 1)]


def _compute_range(values: list[float], margin: float) -> tuple[float, float]:
    finite = [value for value in values if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=1)
    padding = margin * (high - low) if high > low else max(abs(low) / 10, 0.5)
    return low - padding, high + padding


def _draw_series(
    draw: ImageDraw.ImageDraw, series: Series, x_axis: _Axis, y_axis: _Axis, color: str
) -> None:
    def draw_dot(x: float, y: float, radius: float) -> None:
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), color)

    points = [
        (x_axis(x), y_axis(y)) if math.isfinite(x + y) else None
        for x, y in zip(series.x, series.y, strict=True)
    ]
    for _, group in groupby(points, bool):
        if len(segment := [point for point in group if point]) > 1:
            draw.line(segment, color, 2 * SCALE, "curve")
        elif segment:
            draw_dot(*segment[0], 2 * SCALE)
    for point in filter(None, (points[index] for index in series.marker_indices)):
        draw_dot(*point, 4 * SCALE)


def plot_lines(
    series: Sequence[Series],
    title: str,
    x_label: str,
    y_label: str,
    *,
    x_range: Sequence[float] = (),
    y_range: tuple[float, float] | None = None,
    reference_lines: Sequence[float] = (),
    bands: Sequence[Band] = (),
    size: tuple[int, int] = (768, 432),
) -> Tensor:
    """Return an image [y, x, rgb] of `size` (width, height). `reference_lines` are y values.

    The x axis covers the series, the bands and `x_range`.
    """
    width, height = (SCALE * side for side in size)
    image = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(EM)

    def draw_text(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, TEXT_COLOR, font, anchor)

    draw.text((width / 2, 1.2 * EM), title, TEXT_COLOR, ImageFont.load_default(1.25 * EM), "mm")
    left, right, top = 4.5 * EM, width - 1.5 * EM, 4 * EM
    cursor, baseline = left, float(height - EM)
    # The legend wraps, and grows upwards from the bottom edge.
    legend = [(line.name, color, 3 * SCALE) for line, color in zip(series, cycle(SERIES_COLORS))]
    legend += dict.fromkeys((band.name, band.color, EM) for band in bands)
    legend_positions = []
    for name, _, _ in legend:
        length = 3 * EM + font.getlength(name)
        if cursor > left and cursor + length > width:
            cursor, baseline = left, baseline - 1.3 * EM
        legend_positions.append((cursor, baseline))
        cursor += length
    x_values = [*x_range, *(x for line in series for x in line.x)]
    x_values += [x for band in bands for x in (band.start, band.end)]
    x_axis = _Axis(*_compute_range(x_values, 0), left, right)
    values = [*reference_lines, *(y for line in series for y in line.y)]
    y_axis = _Axis(*(y_range or _compute_range(values, 0.05)), baseline - 4 * EM, top)

    # Narrow bands are widened and drawn last, so that they stay visible on a long axis.
    for band in sorted(bands, key=lambda band: band.start - band.end):
        start, end = x_axis(band.start), x_axis(band.end)
        padding = max(0, MIN_BAND_WIDTH - (end - start)) / 2
        draw.rectangle((start - padding, top, end + padding, y_axis.start), band.color)
    for tick in x_axis.get_ticks():
        draw.line((x_axis(tick), y_axis.start, x_axis(tick), top), GRID_COLOR, SCALE)
        draw_text(x_axis(tick), y_axis.start + EM, f"{tick:g}", "mm")
    for tick in y_axis.get_ticks():
        draw.line((left, y_axis(tick), right, y_axis(tick)), GRID_COLOR, SCALE)
        draw_text(left - EM / 2, y_axis(tick), f"{tick:g}", "rm")
    for level in reference_lines:
        draw.line((left, y_axis(level), right, y_axis(level)), REFERENCE_COLOR, SCALE)
    draw.line([(left, top), (left, y_axis.start), (right, y_axis.start)], TEXT_COLOR, SCALE)
    draw_text((left + right) / 2, y_axis.start + 2.4 * EM, x_label, "mm")
    draw_text(EM, top - 1.2 * EM, y_label, "lm")

    for line, color in zip(series, cycle(SERIES_COLORS)):
        _draw_series(draw, line, x_axis, y_axis, color)
    for (name, color, thickness), (x, row) in zip(legend, legend_positions, strict=True):
        y = baseline + height - EM - row
        draw.line((x, y, x + 1.3 * EM, y), color, thickness)
        draw_text(x + 1.7 * EM, y, name, "lm")
    return torch.from_numpy(np.array(image.reduce(SCALE))) / 255
