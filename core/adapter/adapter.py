"""The adapter: after each block of a frozen DiT, the video's tokens attend to F_ID."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .encoder import HEAD_DIM, DualStreamEncoder, build_projection, compute_cross_attention
from .onnx_module import OnnxModule

# The residual's scale at strength 1, relative to the RMS of the token that it is added to.
RESIDUAL_GAIN = 0.25

# For each block, a function of its output [batch, token, channel].
type BlockHooks = list[Callable[[Tensor], Tensor]]


def check_strength(strength: float) -> None:
    if not 0 <= strength < math.inf:
        raise ValueError(f"The adapter's strength is {strength:g}, but must be 0 or more.")


def check_hidden_size(hidden_size: int) -> None:
    if hidden_size % HEAD_DIM:
        raise ValueError(
            f"The adapter's width is {hidden_size}, but must be a multiple of {HEAD_DIM}."
        )


@dataclass(frozen=True)
class AdapterConfig:
    """An adapter's size, and the frozen models that it was trained with."""

    base_model: str
    base_block_count: int
    base_hidden_size: int
    semantic_model: str
    semantic_hidden_size: int
    face_model: str
    hidden_size: int


class IdentityAttention(nn.Module):
    """Gated cross-attention to F_ID. `out` starts at zero, so it is the identity until trained."""

    def __init__(self, base_hidden_size: int, hidden_size: int) -> None:
        super().__init__()
        self.query_gate = build_projection(base_hidden_size, 2 * hidden_size)
        self.key_value = nn.Linear(hidden_size, 2 * hidden_size)
        self.out = nn.Linear(hidden_size, base_hidden_size, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, hidden: Tensor, identity: Tensor, strength: float) -> Tensor:
        query, gate = self.query_gate(hidden.to(self.out.weight.dtype)).chunk(2, dim=-1)
        # Softmax weights sum to 1. The gate lets background tokens ignore the result.
        output = gate.sigmoid() * compute_cross_attention(query, self.key_value(identity.to(query)))
        # Token norms differ tenfold between blocks and models, so the residual scales with them.
        norm = hidden.detach().norm(dim=-1, keepdim=True, dtype=torch.float32)
        rms = (norm / hidden.shape[-1] ** 0.5).to(hidden)
        return hidden.addcmul(self.out(output).to(hidden), rms, value=RESIDUAL_GAIN * strength)


class Adapter(nn.Module):
    """`signature` [block, channel] identifies the base model and its fine-tunes."""

    def __init__(
        self, config: AdapterConfig, signature: Tensor, backbone: OnnxModule | None
    ) -> None:
        super().__init__()
        self.config = config
        self.encoder = DualStreamEncoder(config.semantic_hidden_size, config.hidden_size, backbone)
        self.blocks = nn.ModuleList(
            IdentityAttention(config.base_hidden_size, config.hidden_size)
            for _ in range(config.base_block_count)
        )
        self.signature = nn.Parameter(signature, requires_grad=False)

    def forward(self, tokens: Tensor, crops: Tensor) -> Tensor:
        return self.encoder(tokens, crops)

    def build_block_hooks(self, identity: Tensor, strength: float = 1.0) -> BlockHooks:
        """Return hooks that attend to `identity`, which is F_ID [batch or 1, token, channel]."""
        return [partial(block, identity=identity, strength=strength) for block in self.blocks]
