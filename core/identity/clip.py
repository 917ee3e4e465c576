"""CLIP as the semantic stream, from open_clip or from a host's own loader."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .naming import compute_model_name

# OpenAI's weights were trained with QuickGELU.
PAPER_MODEL, PAPER_WEIGHTS = "ViT-L-14-quickgelu", "openai"


class ClipFeatures(NamedTuple):
    """The penultimate block's tokens [token, channel], and the projected embedding."""

    tokens: Tensor
    embedding: Tensor


class Clip(NamedTuple):
    """`encode` takes a square image [y, x, rgb]."""

    name: str
    encode: Callable[[Tensor], ClipFeatures]


class OpenClip(nn.Module):
    """The image tower of the paper's ViT-L/14, or of the open_clip model in `directory`."""

    def __init__(self, directory: Path | None = None) -> None:
        try:
            import open_clip
        except ImportError as error:
            raise ValueError(
                f"This semantic model needs open_clip, which failed ({error}). With the Python "
                "that runs this program, run: python -m pip install open_clip_torch"
            ) from error

        super().__init__()
        source = (f"local-dir:{directory}", None) if directory else (PAPER_MODEL, PAPER_WEIGHTS)
        self.model = open_clip.create_model(*source, require_pretrained=True).visual
        self.name = compute_model_name("clip", self.model.conv1.weight)
        self.eval().requires_grad_(False)

    def forward(self, image: Tensor) -> ClipFeatures:
        config = self.model.preprocess_cfg
        mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
        pixels = F.interpolate(
            image.permute(2, 0, 1)[None], self.model.image_size, mode="bicubic", antialias=True
        )
        # CLIP was trained on 8-bit images, and other hosts round too.
        pixels = (255 * pixels.clamp(0, 1)).round() / 255
        output = self.model.forward_intermediates(
            ((pixels - mean) / std).to(self.model.conv1.weight),
            indices=[-2],
            output_fmt="NLC",
            output_extra_tokens=True,
        )
        tokens = torch.cat(
            output["image_intermediates_prefix"] + output["image_intermediates"], dim=1
        )
        return ClipFeatures(tokens[0].float().cpu(), output["image_features"][0].float().cpu())
