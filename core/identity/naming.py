"""Model names that identify the weights, independent of their path and dtype."""

import zlib

from torch import Tensor


def compute_model_name(family: str, patch_weights: Tensor) -> str:
    """Return a name such as dinov2-384-1a2b3c4d, from weight signs, which no dtype changes."""
    signs = patch_weights.signbit().cpu().numpy().tobytes()
    return f"{family}-{len(patch_weights)}-{zlib.crc32(signs):08x}"
