import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from temporal_id.core.video.boundary import correct_boundary_error


def test_error_on_last_fixed_frame_decays_over_later_frames():
    denoised, expected = torch.zeros(1, 2, 5, 3, 3), torch.ones(1, 2, 3, 3)
    corrected = correct_boundary_error(denoised, expected, 1, sigma=1.0)
    assert corrected[0, 0, :, 0, 0].tolist() == pytest.approx([0, 0, 0.65, 0.4225, 0.274625])


@given(index=st.integers(0, 4), offset=st.floats(0.5, 3))
def test_jump_after_fixed_frames_is_more_than_halved(index, offset):
    """The true video is static, and the prediction is displaced from it by `offset`."""
    expected = torch.randn(1, 2, 3, 3)
    denoised = expected[:, :, None].repeat(1, 1, 6, 1, 1) + offset
    corrected = correct_boundary_error(denoised, expected, index, sigma=0.95)
    errors = (corrected - expected[:, :, None]).mean((0, 1, 3, 4))[index + 1 :]
    assert 0 < errors[0] < offset / 2
    assert (errors.diff() > 0).all()
    assert torch.equal(corrected[:, :, : index + 1], denoised[:, :, : index + 1])


def test_low_sigma_and_exact_prediction_are_unchanged():
    denoised, expected = torch.randn(1, 2, 5, 3, 3), torch.randn(1, 2, 3, 3)
    assert torch.equal(correct_boundary_error(denoised, expected, 1, sigma=0.89), denoised)
    assert torch.equal(correct_boundary_error(denoised, denoised[:, :, 1], 1, sigma=1.0), denoised)
