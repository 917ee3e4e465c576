"""The Dual-Stream Identity Encoder (section III-B)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .onnx_module import OnnxModule

HEAD_DIM = 32
# The standard deviation of the blur that the high-pass filter subtracts, over the crop's size.
BLUR_SIGMA = 1 / 16


def apply_high_pass(images: Tensor) -> Tensor:
    """Apply the filter H to square `images` [n, rgb, y, x]. Flat regions become 0.5."""
    positions = torch.linspace(0, 1, images.shape[-1], device=images.device)
    blur = (-0.5 * ((positions - positions[:, None]) / BLUR_SIGMA) ** 2).softmax(-1)
    return 0.5 + images - blur @ images @ blur.T


def compute_cross_attention(query: Tensor, key_value: Tensor) -> Tensor:
    """Attend from [batch, token, channel] to [batch or 1, token, (key, value) channel]."""
    query, key, value = (
        rearrange(x.expand(len(query), -1, -1), "b n (h d) -> b h n d", d=HEAD_DIM)
        for x in (query, *key_value.chunk(2, dim=-1))
    )
    return rearrange(F.scaled_dot_product_attention(query, key, value), "b h n d -> b n (h d)")


def build_projection(in_features: int, out_features: int) -> nn.Sequential:
    """Return a linear layer that normalizes its input, for features of any scale."""
    linear = nn.Linear(in_features, out_features)
    nn.init.normal_(linear.weight, std=in_features**-0.5)
    return nn.Sequential(nn.LayerNorm(in_features, elementwise_affine=False), linear)


class DetailStream(nn.Module):
    """Eq. 1's gated term: the semantic tokens attend to features of the high-passed crop."""

    def __init__(self, backbone: OnnxModule, hidden_size: int) -> None:
        super().__init__()
        channels, rows, columns = backbone.compute_output_shape()
        self.backbone = backbone
        self.project = build_projection(channels, hidden_size)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(rows * columns, hidden_size))
        self.query = build_projection(hidden_size, hidden_size)
        self.key_value = build_projection(hidden_size, 2 * hidden_size)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, semantic: Tensor, crops: Tensor) -> Tensor:
        images = apply_high_pass(self.backbone.resize_crops(crops))
        features = rearrange(self.backbone(images), "n c y x -> n (y x) c")
        detail = self.project(features) + self.position_embedding
        return self.alpha * compute_cross_attention(self.query(semantic), self.key_value(detail))


class DualStreamEncoder(nn.Module):
    """Without a `backbone`, this is the paper's single-stream baseline."""

    def __init__(self, semantic_size: int, hidden_size: int, backbone: OnnxModule | None) -> None:
        super().__init__()
        self.semantic = nn.Sequential(
            *build_projection(semantic_size, 2 * hidden_size),
            nn.GELU(),
            *build_projection(2 * hidden_size, hidden_size),
        )
        self.detail = None if backbone is None else DetailStream(backbone, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, tokens: Tensor, crops: Tensor) -> Tensor:
        """Eq. 1: F_ID, from frozen `tokens` [n, token, channel] and `crops` [n, y, x, rgb]."""
        semantic = self.semantic(tokens)
        return self.norm(semantic + self.detail(semantic, crops) if self.detail else semantic)
