"""The boundary correction as a patch of a guider."""

from typing import Any

from torch import Tensor

from ....core.video.boundary import correct_boundary_error
from ..compat import noises_fixed_frames


def add_boundary_correction(guider: Any, video: Tensor, mask: Tensor) -> None:
    """Patch a copied guider, for a window in whose `video` the `mask` fixes the overlap."""
    model = guider.model_patcher.model
    if not noises_fixed_frames(model):
        return
    is_fixed = (mask[0] == 0).flatten(2).all(2).all(0)
    run_ends = (is_fixed[:-1] & ~is_fixed[1:]).nonzero()
    if not len(run_ends):
        return
    index = int(run_ends[0])
    expected = model.latent_format.process_in(video)[:, :, index]

    def correct_prediction(step: dict[str, Any]) -> Tensor:
        # With audio, the streams are packed end to end, and the video is first.
        denoised = step["denoised"].flatten(1).clone()
        predicted = denoised[:, : video.numel()].view(video.shape)
        sigma = float(step["sigma"].max())
        predicted.copy_(correct_boundary_error(predicted, expected, index, sigma))
        return denoised.view(step["denoised"].shape)

    options, key = guider.model_options, "sampler_post_cfg_function"
    options[key] = [*options.get(key, ()), correct_prediction]
