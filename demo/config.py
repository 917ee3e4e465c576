"""The demo transformer's configuration, and its default sampling parameters."""

from typing import Any

import torch

# The toy transformers train and sample here. Their VAEs stay on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The window length that the model was trained on.
WINDOW_FRAMES = 21

# Arguments of diffusers' `WanTransformer3DModel`. ComfyUI infers the same from the weights.
TRANSFORMER: dict[str, Any] = {"num_attention_heads": 2, "num_layers": 5, "ffn_dim": 640}

# ComfyUI's default timestep shift for every Wan model.
SHIFT = 8.0
STEPS = 20
