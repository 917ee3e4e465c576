"""The token layout and the inputs of a self-attention call, for any model."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .rope import RotaryEmbedding


def get_token_grid(latent_shape: Sequence[int], patch_size: int = 2) -> tuple[int, int]:
    """Return the rows and columns of tokens in a frame. An odd size is padded."""
    return math.ceil(latent_shape[-2] / patch_size), math.ceil(latent_shape[-1] / patch_size)


class TokenLayout(NamedTuple):
    """The video's tokens within a sequence that may also hold text, audio and references.

    `times` and `columns` are RoPE positions, and `step` is the usual difference in `times`. `start`
    is the index of the first video token, from the sequence's end if it is negative.
    """

    times: Sequence[float]
    rows: int
    columns: Sequence[float]
    rope: RotaryEmbedding
    head_dim: int
    step: float = 1.0
    start: int = 0

    @property
    def frame_tokens(self) -> int:
        return self.rows * len(self.columns)

    def get_position_ids(self) -> tuple[Tensor, Tensor]:
        """Return the frames' times and the columns' positions."""
        return torch.tensor(self.times).float(), torch.tensor(self.columns).float()


class AttentionInputs(NamedTuple):
    """A self-attention call's tensors after RoPE, as [batch, head, token, channel].

    `first_head` is the index of the first head, for a patch that calls attention in head groups.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    first_head: int = 0

    @property
    def heads(self) -> slice:
        return slice(self.first_head, self.first_head + self.query.shape[1])


# Takes the output [batch, head, token, channel] of the user's attention, and returns the block's.
type MergeOutput = Callable[[Tensor], Tensor]
# Runs before the user's attention, which may change its inputs in place. None leaves its output.
type AttentionHook = Callable[[AttentionInputs], MergeOutput | None]
# By block index.
type AttentionHooks = dict[int, AttentionHook]
