"""Aligns a window's new frames with its fixed ones, for a model that sees those noised."""

import torch
from torch import Tensor

# The fraction of a latent frame's error that the next one has too, while the layout is undecided.
# A higher value slows the subject. A lower one lets it jump at the boundary.
CORRELATION = 0.65
LAYOUT_SIGMA = 0.9


def correct_boundary_error(denoised: Tensor, expected: Tensor, index: int, sigma: float) -> Tensor:
    """Correct the x0 prediction [batch, channel, time, y, x], whose frame `index` is `expected`.

    At high noise the model cannot see the fixed frames, and predicts a clip that jumps from them.
    Its error on the last one is known, so a decaying fraction is removed from the frames after it.
    Apply this before the solver's step: a multistep solver recomputes its state from predictions.
    """
    if sigma < LAYOUT_SIGMA:
        return denoised
    distance = torch.arange(denoised.shape[2], device=denoised.device) - index
    weights = torch.where(distance > 0, CORRELATION ** distance.clamp(min=0), 0).view(-1, 1, 1)
    error = expected.to(denoised) - denoised[:, :, index]
    return denoised + weights.to(denoised) * error[:, :, None]
