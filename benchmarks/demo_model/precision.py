"""Training precision: bf16 on a GPU or a CPU with bf16 instructions, and otherwise float32."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from temporal_id.core.cpu import HAS_BF16


def mixed_precision(device: str = "cpu") -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device != "cpu" or HAS_BF16)


def use_muon_precision(device: str) -> AbstractContextManager[object]:
    """Keep Muon in float32 on a CPU without bf16. It has no option to skip its cast."""
    return nullcontext() if device != "cpu" or HAS_BF16 else _NoCastToBf16()


class _NoCastToBf16(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)
