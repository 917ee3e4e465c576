import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from temporal_id.core.video.color_drift import (
    apply_color_transform,
    correct_color_drift,
    create_color_thumbnail,
    estimate_color_transform,
)
from temporal_id.demo.world.animation import sample_poses
from temporal_id.demo.world.character import sample_character
from temporal_id.demo.world.renderer import render_frames

WINDOW_LENGTH, OVERLAP, WINDOW_COUNT = 21, 5, 6
STRIDE = WINDOW_LENGTH - OVERLAP
FRAME_COUNT = OVERLAP + WINDOW_COUNT * STRIDE
FRAME_INDICES = torch.arange(FRAME_COUNT).view(-1, 1, 1, 1)
LEVEL = 1 / 255


def render_character(action):
    rng = random.Random(1)
    labels = torch.tensor([sample_character(rng)] * FRAME_COUNT)
    painting = render_frames(
        labels, sample_poses(action, FRAME_COUNT, rng), torch.zeros(FRAME_COUNT, dtype=int)
    )
    return painting.frames.permute(0, 2, 3, 1)


def render_texture(pan=0.0, zoom=0.0, seed=0, frames=FRAME_COUNT):
    """Render a camera that pans and zooms over a random texture."""
    noise = torch.rand(1, 3, 40, 64, generator=torch.Generator().manual_seed(seed))
    texture = F.interpolate(0.2 + 0.5 * noise, scale_factor=6, mode="bicubic")
    matrices = [[[0.4 - zoom * t, 0, pan * t - 0.5], [0, 0.4 - zoom * t, 0]] for t in range(frames)]
    grid = F.affine_grid(torch.tensor(matrices), (frames, 3, 64, 96), align_corners=False)
    textures = texture.expand(frames, -1, -1, -1)
    return F.grid_sample(textures, grid, align_corners=False).permute(0, 2, 3, 1)


def add_drift(frames, amount):
    return 0.5 + (frames - 0.5) * (1 + 0.02 * amount) + amount * torch.tensor([0.006, 0, -0.006])


def chain_windows(truth, drift=0.0, strength=1.0, new_shot_index=None):
    """Simulate windows that continue the colors of their overlap, and add `drift` to them."""
    chunks, overlap_frames, reference = [], None, None
    for index in range(WINDOW_COUNT):
        frames = truth[index * STRIDE :][:WINDOW_LENGTH].clone()
        if overlap_frames is not None:
            colors = F.pad(frames, (0, 1), value=1).double()
            change = (overlap_frames - frames[:OVERLAP]).reshape(-1, 3).double()
            frames += colors @ torch.linalg.lstsq(colors[:OVERLAP].reshape(-1, 4), change).solution
            frames = add_drift(
                frames, drift * (FRAME_INDICES[:WINDOW_LENGTH] + 1) / WINDOW_LENGTH
            ).clamp(0, 1)
        reference = correct_color_drift(
            frames, overlap_frames, None if index == new_shot_index else reference, strength
        )
        chunks.append(frames[:STRIDE])
        overlap_frames = frames[STRIDE:]
    return torch.cat([*chunks, overlap_frames])


def compute_final_rmse(frames, truth):
    return float((frames - truth)[-STRIDE:].square().mean().sqrt())


@pytest.mark.parametrize(
    "render",
    [
        lambda: render_character("plays"),
        lambda: render_texture(pan=0.01),
        lambda: render_texture(zoom=0.002),
    ],
)
def test_drift_is_removed_without_flashes(render):
    truth = render()
    corrected = chain_windows(truth, drift=1)
    assert (
        compute_final_rmse(corrected, truth)
        < compute_final_rmse(chain_windows(truth, drift=1, strength=0), truth) / 4
    )
    assert (corrected - truth).mean((1, 2)).diff(dim=0).abs().max() < LEVEL / 2
    assert torch.equal(corrected[:STRIDE], truth[:STRIDE])


def test_half_strength_removes_half_the_drift():
    truth = render_texture()
    half, uncorrected = (
        compute_final_rmse(chain_windows(truth, 1, strength), truth) for strength in (0.5, 0)
    )
    assert half == pytest.approx(uncorrected / 2, rel=0.15)


def test_moving_subject_is_not_corrected():
    background = render_texture()
    covered = torch.arange(96).view(-1, 1) < 150 - 3 * (FRAME_INDICES - 55).abs()
    for subject in (background.mean((0, 1, 2)) + 0.02, render_texture(seed=1) * 0.9):
        truth = torch.where(covered, subject, background)
        assert (chain_windows(truth) - truth).abs().max() < LEVEL
    truth = render_character("leaves")
    assert (chain_windows(truth) - truth).abs().max() < LEVEL


@pytest.mark.parametrize(
    "lighting",
    [
        0.92 ** (FRAME_INDICES / STRIDE),
        1 + torch.tensor([0.0, -0.004, -0.006]) * FRAME_INDICES,
        torch.where(FRAME_INDICES > 44, 0.9, 1.0),
        torch.where(FRAME_INDICES > 2 * STRIDE + OVERLAP, 0.6, 1.0),
    ],
    ids=["dusk", "sunset", "step within a window", "step at a boundary"],
)
def test_lighting_change_is_preserved(lighting):
    truth = render_texture(pan=0.002) * lighting
    assert compute_final_rmse(chain_windows(truth), truth) < LEVEL


def test_new_shot_preserves_small_lighting_change():
    truth = render_texture() * torch.where(FRAME_INDICES > 2 * STRIDE + OVERLAP, 0.97, 1.0)
    assert compute_final_rmse(chain_windows(truth, new_shot_index=2), truth) < LEVEL / 4
    assert compute_final_rmse(chain_windows(truth), truth) > 2 * LEVEL


@settings(max_examples=15)
@given(st.floats(-3, 3), st.floats(0, 0.1), st.integers(0, 100))
def test_transform_is_estimated_across_a_pan(amount, pan, seed):
    before, after = map(create_color_thumbnail, render_texture(pan, seed=seed, frames=2))
    transform = estimate_color_transform(add_drift(after, amount), before)
    assert (apply_color_transform(add_drift(after, amount), transform) - after).abs().mean() < LEVEL


@pytest.mark.parametrize("shape", [(2, 16, 16), (5, 8, 900), (6, 1, 1), (9, 64, 48)])
def test_flat_and_degenerate_windows_are_unchanged(shape):
    frames = torch.full((*shape, 3), 0.25)
    correct_color_drift(frames, frames[:5].clone(), correct_color_drift(frames, None, None))
    assert (frames == 0.25).all()


def render_gradient_frames(top, bottom, frame_count):
    """Render a red bar, 20 pixels wide, on an untextured vertical gradient."""
    rows = torch.tensor(top).lerp(torch.tensor(bottom), torch.linspace(0, 1, 64)[:, None])
    frames = rows[:, None].repeat(frame_count, 1, 96, 1)
    frames[:, :, 60:80] = torch.tensor([0.9, 0.1, 0.1])
    return frames


def correct_gradient_window(top, bottom, strength=1.0):
    """Return the window with these colors after its overlap, its correction, and the truth."""
    truth = render_gradient_frames([0.4, 0.5, 0.6], [0.5, 0.5, 0.4], WINDOW_LENGTH)
    frames = torch.cat([truth[:OVERLAP], render_gradient_frames(top, bottom, STRIDE)])
    # The reference is the background alone, so it has no texture to match.
    reference = create_color_thumbnail(truth[0, :, :1].expand(-1, 96, -1))
    corrected = frames.clone()
    correct_color_drift(corrected, truth[:OVERLAP], reference, strength)
    return frames, corrected, truth


@pytest.mark.parametrize("strength", [0.5, 1.0])
def test_untextured_background_is_corrected_and_subject_is_unchanged(strength):
    frames, corrected, truth = correct_gradient_window(
        [0.44, 0.5, 0.57], [0.47, 0.53, 0.4], strength
    )
    assert (corrected - frames.lerp(truth, strength)).abs().max() < LEVEL


def test_lighting_change_on_untextured_background_is_preserved():
    frames, corrected, _ = correct_gradient_window([0.24, 0.3, 0.36], [0.3, 0.3, 0.24])
    assert torch.equal(corrected, frames)
