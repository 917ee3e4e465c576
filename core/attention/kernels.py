"""Fused attention that also returns its log-sum-exp, which PyTorch's public operator drops."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

# Elements in one temporary tensor. A CPU needs it to fit its cache, and a GPU needs few launches.
MAX_CPU_ELEMENTS, MAX_GPU_ELEMENTS = 2**21, 2**26


class AttentionOutput(NamedTuple):
    """`output` is [batch, head, query, channel], and `logsumexp` [batch, head, query]."""

    output: Tensor
    logsumexp: Tensor


def get_chunk_size(device: torch.device, item_elements: int) -> int:
    """Return how many items of `item_elements` each to process at a time."""
    max_elements = MAX_CPU_ELEMENTS if device.type == "cpu" else MAX_GPU_ELEMENTS
    return max(1, max_elements // item_elements)


def compute_attention_with_lse(query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
    """Attention over [batch, head, token, channel], on the kernel that PyTorch would choose."""
    aten = torch.ops.aten
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        return _compute_differentiable_attention(query, key, value)
    if query.is_cpu:
        return AttentionOutput(*aten._scaled_dot_product_flash_attention_for_cpu(query, key, value))
    backend = SDPBackend(torch._fused_sdp_choice(query, key, value)) if query.is_cuda else None
    match backend:
        case SDPBackend.CUDNN_ATTENTION:
            result = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True)
        case SDPBackend.FLASH_ATTENTION:
            result = aten._scaled_dot_product_flash_attention(query, key, value)
        case SDPBackend.EFFICIENT_ATTENTION:
            result = aten._scaled_dot_product_efficient_attention(query, key, value, None, True)
        case _:
            return compute_chunked_attention(query, key, value)
    # cuDNN's log-sum-exp has a trailing axis, and the efficient kernel pads its queries.
    return AttentionOutput(result[0], result[1].flatten(2)[..., : query.shape[2]])


def _compute_differentiable_attention(query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
    """No kernel differentiates its log-sum-exp. The mean score has the same gradient."""
    with torch.no_grad():
        logsumexp = compute_attention_with_lse(query, key, value).logsumexp
    mean_key = F.scaled_dot_product_attention(query.detach(), key.detach(), key)
    mean_score = (query * mean_key).float().sum(-1) * query.shape[-1] ** -0.5
    output = F.scaled_dot_product_attention(query, key, value)
    return AttentionOutput(output, logsumexp + (mean_score - mean_score.detach()))


def compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor) -> AttentionOutput:
    """The same from plain operators, for devices with no such kernel."""
    outputs, logsumexps = [], []
    for chunk in query.split(get_chunk_size(query.device, key.shape[:3].numel()), dim=2):
        scores = (chunk * query.shape[-1] ** -0.5 @ key.mT).float()
        outputs.append(scores.softmax(-1).to(value.dtype) @ value)
        logsumexps.append(scores.logsumexp(-1))
    return AttentionOutput(torch.cat(outputs, dim=2), torch.cat(logsumexps, dim=2))
