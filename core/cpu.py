"""CPU feature detection."""

import torch

# With these instructions bf16 is twice as fast as float32. Emulated, it is up to 40 times slower.
HAS_BF16: bool = torch.cpu._is_avx512_bf16_supported()
