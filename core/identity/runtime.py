"""Where the pretrained models run, and the preprocessing that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..cpu import HAS_BF16

CPU = torch.device("cpu")
PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
PIXEL_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class HostedModel(nn.Module):
    """Wraps `model`, so that a host's forward hook can own it without a reference cycle."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


@dataclass(frozen=True)
class ModelRuntime:
    """A host that manages memory passes `register`, and moves each model to `device` on demand."""

    device: torch.device = CPU
    register: Callable[[HostedModel], None] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cpu" and HAS_BF16 else torch.float32

    def host_model(self, model: nn.Module) -> HostedModel:
        hosted = HostedModel(model)
        if self.register is None:
            return hosted.to(self.device)
        self.register(hosted)
        return hosted

    def normalize_image(self, image: Tensor, height: int, width: int) -> Tensor:
        """Convert [y, x, rgb] to a model's input [1, rgb, height, width]."""
        pixels = image.permute(2, 0, 1)[None].float()
        pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        return ((pixels - PIXEL_MEAN) / PIXEL_STD).to(self.device, self.dtype)
