"""What nodes show of references, anchors and write decisions."""

from collections.abc import Iterable, Sequence

import torch
from comfy_execution.utils import get_executing_context
from server import PromptServer
from torch import Tensor

from ...core.identity.preview import highlight_masks, stack_detections
from ...core.image_ops import add_caption, letterbox_image
from ...core.memory.bank import MemoryBank
from ...core.memory.write import WriteDecision, format_decisions

PREVIEW_SIZE = 512, 640


def send_status_text(text: str) -> None:
    """Show `text` on the running node. The editor does not render a UI output's `text`."""
    if (context := get_executing_context()) is not None:
        PromptServer.instance.send_progress_text(text, context.node_id)


def caption_images(images: Iterable[Tensor], captions: Iterable[str]) -> Tensor:
    """Return [index, y, x, rgb]: each image at the preview size, above its caption."""
    return torch.stack(
        [
            add_caption(letterbox_image(image, *PREVIEW_SIZE), caption)
            for image, caption in zip(images, captions, strict=True)
        ]
    )


def render_anchors(bank: MemoryBank) -> tuple[Tensor, list[str]]:
    """Return each anchor's preview and caption, with the number that Edit Bank takes."""
    captions = [
        f"Anchor {number}: {'reference' if anchor.is_reference else 'written'}"
        for number, anchor in enumerate(bank.anchors, 1)
    ]
    return caption_images(highlight_masks(*stack_detections(bank.detections)), captions), captions


def build_decisions_ui(decisions: Sequence[WriteDecision]) -> dict[str, list[object]]:
    """Return the UI output that /history holds: a summary, and a record for each frame."""
    return {
        "text": [format_decisions(decisions)],
        "write_decisions": [
            {"frame_index": frame_index, "reason": reason.name.lower(), "message": reason.value}
            for frame_index, reason in decisions
        ],
    }
