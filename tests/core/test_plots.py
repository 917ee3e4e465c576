import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageColor

from temporal_id.core.plots import SERIES_COLORS, Band, Series, plot_lines


def get_series_mask(y, color_index=0, **options):
    """Return the pixels above the legend that have the series' color."""
    series = [Series("other", [], [])] * color_index + [Series("line", range(len(y)), y, **options)]
    chart = plot_lines(series, "title", "x", "y", y_range=(0, 1))
    return (chart[:-40] * 255 - torch.tensor(ImageColor.getrgb(SERIES_COLORS[color_index]))).norm(
        dim=-1
    ) < 30


def test_increasing_series_rises_in_its_color():
    rows, columns = get_series_mask([0, 0.5, 1], color_index=1).nonzero().T.float()
    assert torch.corrcoef(torch.stack([rows, columns]))[0, 1] < -0.99


def test_nan_leaves_gap_and_isolated_point_is_drawn():
    columns = get_series_mask([0.5, 0.5, math.nan, 0.5, math.nan, 0.5, 0.5]).any(0).nonzero()[:, 0]
    assert (columns.diff() > 1).sum() == 2


def test_markers_are_drawn():
    assert (
        get_series_mask([0.5] * 3, marker_indices=[1]).any(1).sum()
        > 2 * get_series_mask([0.5] * 3).any(1).sum()
    )


def test_bands_set_the_x_range_and_a_narrow_band_stays_visible():
    bands = [Band("a", 0, 750, "red"), Band("b", 750, 750.1, "blue"), Band("a", 750.1, 1000, "red")]
    row = plot_lines([], "title", "x", "y", bands=bands)[100]
    red, blue = ((row == torch.tensor(x)).all(-1).nonzero() for x in ([1, 0, 0], [0, 0, 1]))
    assert 3 <= len(blue) <= 7
    assert 0.74 < (blue.float().mean() - red.min()) / (red.max() - red.min()) < 0.76


@settings(max_examples=15)
@given(st.lists(st.floats(width=32), max_size=4))
def test_arbitrary_values_give_image_of_requested_size(y):
    chart = plot_lines([Series("a", range(len(y)), y)], "t", "x", "y", size=(320, 240))
    assert chart.shape == (240, 320, 3)
