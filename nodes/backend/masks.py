"""MASK inputs. Load Image outputs a file's transparency and a painted mask on one socket."""

from collections.abc import Sequence
from typing import Any

import torch
from comfy_execution.graph_utils import is_link
from torch import Tensor

from ...core.identity.references import is_marked, pair_with_masks

IMAGE_LOADERS = {"LoadImage", "LoadImageOutput"}
# The mask editor saves its result under a name that contains this.
MASK_EDITOR_PREFIX = "clipspace"


def split_masks(batches: Sequence[Tensor]) -> list[Tensor]:
    """Return each [y, x] mask of MASK values, which may lack the batch axis."""
    return [mask for batch in batches for mask in batch.reshape(-1, *batch.shape[-2:])]


def is_transparency_mask(hidden: Any, input_id: str) -> bool:
    """Whether that input of the running node is white where an image file is transparent."""
    if hidden is None or hidden.dynprompt is None:
        return False
    link = hidden.dynprompt.get_node(hidden.unique_id)["inputs"].get(input_id)
    if not is_link(link):
        return False
    source = hidden.dynprompt.get_node(link[0])
    is_painted = MASK_EDITOR_PREFIX in str(source["inputs"].get("image"))
    return source["class_type"] in IMAGE_LOADERS and not is_painted


def apply_transparency(images: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor]:
    """Return the images with the alpha channel that Load Image split off as `masks`."""
    restored = []
    for image, mask in pair_with_masks(images, masks):
        if mask is not None and is_marked(mask) and mask.shape == image.shape[:2]:
            restored.append(torch.cat([image[..., :3], 1 - mask[..., None]], dim=-1))
        else:
            restored.append(image)
    return restored
