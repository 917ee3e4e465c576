"""The terms of the training objective (Eq. 6), and the flow-warped reference of Eq. 5."""

from collections.abc import Iterator
from itertools import pairwise

import cv2
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..image_ops import quantize_image
from .onnx_module import OnnxModule

# In cycles per latent frame. The upper half of the temporal spectrum counts as flicker.
FLICKER_FREQUENCY = 0.25
# A warped patch whose mean absolute error exceeds this is occluded, or has rotated.
MAX_WARP_ERROR = 0.04
WARP_PATCH_SIZE = 5


def compute_diffusion_loss(velocity: Tensor, clean: Tensor, noise: Tensor) -> Tensor:
    """Return the flow-matching loss."""
    return F.mse_loss(velocity.float(), noise - clean)


def compute_face_loss(recognizer: OnnxModule, faces: Tensor, target_faces: Tensor) -> Tensor:
    """Return the cosine distance of each pair of aligned crops [n, y, x, rgb].

    The target is the ground-truth frame: the reference image would also impose its pose.
    """
    predicted = recognizer(recognizer.resize_crops(faces)).float()
    target = recognizer(recognizer.resize_crops(target_faces)).float()
    return 1 - F.cosine_similarity(predicted, target, dim=-1)


def compute_consistency_loss(latents: Tensor, warped: Tensor) -> Tensor:
    """Eq. 4 and 5, over [..., time, y, x]. The FFT is linear, so it is taken of the difference."""
    spectrum = torch.fft.fft(latents.float() - warped.float(), dim=-3, norm="ortho")
    frequencies = torch.fft.fftfreq(latents.shape[-3], device=latents.device)
    is_high = frequencies.abs() >= FLICKER_FREQUENCY
    return (is_high[:, None, None] * torch.view_as_real(spectrum).square().sum(-1)).mean()


def warp_frame(frames: Tensor, source_index: int, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Warp one of `frames` [frame, y, x, rgb], and its `mask`, to every frame by optical flow.

    The result has the clip's motion without its flicker. Where the warp fails, it is the clip.
    """
    source = torch.cat([rearrange(frames[source_index], "y x c -> c y x"), mask[None]])
    warped, masks = frames.clone(), mask.expand(len(frames), -1, -1).clone()
    for order in (list(range(source_index, len(frames))), list(range(source_index, -1, -1))):
        for index, coordinates in zip(order[1:], _accumulate_flow(frames[order]), strict=True):
            sampled = rearrange(_sample_bilinear(source, coordinates), "c y x -> y x c")
            error = (sampled[..., :3] - frames[index]).abs().mean(-1)[None]
            patch_error = F.avg_pool2d(
                error, WARP_PATCH_SIZE, 1, WARP_PATCH_SIZE // 2, count_include_pad=False
            )[0]
            confidence = (2 - 2 * patch_error / MAX_WARP_ERROR).clamp(0, 1)
            warped[index].lerp_(sampled[..., :3], confidence[..., None])
            masks[index] = sampled[..., 3] > 0.5
    return warped, masks


def _accumulate_flow(frames: Tensor) -> Iterator[Tensor]:
    """Yield, for each frame after the first, its pixels' coordinates in the first."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    gray_frames = quantize_image(frames.mean(-1)).numpy()
    y, x = (torch.arange(size, dtype=torch.float32) for size in gray_frames.shape[1:])
    coordinates = grid = torch.stack(torch.meshgrid(x, y, indexing="xy"))
    for previous, current in pairwise(gray_frames):
        flow = torch.from_numpy(estimator.calc(current, previous, None))  # type: ignore[call-overload]
        coordinates = _sample_bilinear(coordinates, grid + rearrange(flow, "y x c -> c y x"))
        yield coordinates


def _sample_bilinear(maps: Tensor, coordinates: Tensor) -> Tensor:
    """Sample `maps` [channel, y, x] at pixel `coordinates` [(x, y), y, x]."""
    size = torch.tensor(maps.shape[:0:-1])
    grid = 2 * rearrange(coordinates, "c y x -> 1 y x c") / (size - 1) - 1
    return F.grid_sample(maps[None], grid, padding_mode="border", align_corners=True)[0]
