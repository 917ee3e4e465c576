"""The totem benchmark's estimator, metrics and VAE."""

import random

import pytest
import torch

from temporal_id.benchmarks.identity.metrics import pool_metric
from temporal_id.benchmarks.totems.estimator import estimate_attributes
from temporal_id.benchmarks.totems.model import LosslessVae, to_cells, to_frames
from temporal_id.benchmarks.totems.trials import Totem, score_cells
from temporal_id.benchmarks.totems.world import (
    FOREGROUND,
    GRID_SIZE,
    HEAD_Y,
    render_clips,
    sample_totem_poses,
)

TWO_ROTATIONS = torch.tensor([[GRID_SIZE / 2, HEAD_Y, index * torch.pi / 6] for index in range(24)])


def render_clip(colors, poses):
    return render_clips(colors[None], poses[None])[0]


@pytest.mark.parametrize("seed", range(4))
def test_estimator_recovers_rendered_colors(seed):
    colors, poses = Totem.from_seed(seed).colors, sample_totem_poses(30, random.Random(seed))
    prediction = estimate_attributes(render_clip(colors, poses))
    errors = (prediction.labels - colors[FOREGROUND]).norm(dim=2)[prediction.label_visibility]
    assert errors.mean() < 0.05


def test_estimator_rejects_sheared_figure_and_empty_frame():
    colors = Totem.from_seed(0).colors
    intact, empty = render_clip(colors, torch.tensor([[12, HEAD_Y, 0], [-40, HEAD_Y, 0]]))
    sheared = torch.cat([intact[:, :12].roll(5, dims=2), intact[:, 12:]], dim=1)
    prediction = estimate_attributes(torch.stack([intact, sheared, empty]))
    assert prediction.well_formed[:2].tolist() == [True, False]
    assert prediction.present[[0, 2]].tolist() == [True, False]


def test_far_side_change_does_not_affect_near_side_error():
    totem = Totem.from_seed(0)
    changed = totem.colors.clone()
    changed[totem.far_index] = (changed[totem.far_index] + 0.5) % 1
    cells = torch.cat([render_clip(colors, TWO_ROTATIONS) for colors in (totem.colors, changed)])
    metrics = score_cells(cells, totem)
    assert pool_metric([metrics], "far side") > 0.7
    assert pool_metric([metrics], "near side") < 0.05


def test_vae_is_lossless_on_every_fourth_frame():
    frames = to_frames(render_clip(Totem.from_seed(0).colors, TWO_ROTATIONS[:9]))
    vae = LosslessVae()
    decoded = vae.decode(vae.encode(frames))
    assert len(decoded) == len(frames)
    assert torch.allclose(to_cells(decoded[::4]), to_cells(frames[::4]), atol=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_reference_side_and_background_drift_are_measured(seed):
    totem = Totem.from_seed(seed)
    cells = to_cells(totem.image[None]).repeat(18, 1, 1, 1)
    cells[12:] = render_clip(totem.colors, torch.tensor([[12, HEAD_Y, 0]]))
    cells[12:, 0] += 0.02
    metrics = score_cells(cells, totem)
    assert pool_metric([metrics], "reference side in view") == pytest.approx(2 / 3)
    assert pool_metric([metrics], "background drift") == pytest.approx(0.02, abs=0.002)
