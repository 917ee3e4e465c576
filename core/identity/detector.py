"""Object detection with DETR: the boxes of the people and animals in an image."""

from typing import NamedTuple

import torch
from torch import Tensor

from .runtime import ModelRuntime

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# The range of the model input's longer side, in pixels.
MIN_INPUT_SIZE, MAX_INPUT_SIZE = 256, 640
MIN_CONFIDENCE = 0.7
CHARACTER_LABELS = frozenset(
    {"person", "teddy bear", "bird", "cat", "dog", "horse", "sheep", "cow"}
    | {"elephant", "bear", "zebra", "giraffe"}
)


class DetectedBox(NamedTuple):
    """`corners` [2, (x, y)] are the top left and the bottom right, in pixels."""

    corners: Tensor
    confidence: float

    @property
    def area(self) -> float:
        return float(self.corners.diff(dim=0).prod())


class ObjectDetector:
    def __init__(self, source: str, runtime: ModelRuntime) -> None:
        # transformers takes seconds to import, which would delay ComfyUI's start.
        from transformers import DetrForObjectDetection, logging

        # Its load report lists unused batch norm counters, which would read as an error.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            model, report = DetrForObjectDetection.from_pretrained(
                source, dtype=runtime.dtype, output_loading_info=True
            )
        finally:
            logging.set_verbosity(verbosity)
        if missing_keys := report["missing_keys"]:
            raise ValueError(f"{source} is not a DETR detector: it lacks {min(missing_keys)}.")
        labels = model.config.id2label or {}
        self._classes = [int(index) for index, label in labels.items() if label in CHARACTER_LABELS]
        self._model, self._runtime = runtime.host_model(model), runtime

    @torch.no_grad()
    def detect_characters(self, image: Tensor) -> list[DetectedBox]:
        """Return the people and animals in `image` [y, x, rgb], largest first."""
        height, width = image.shape[:2]
        scale = min(max(height, width, MIN_INPUT_SIZE), MAX_INPUT_SIZE) / max(height, width)
        size = (max(1, round(scale * side)) for side in (height, width))
        output = self._model(self._runtime.normalize_image(image, *size))
        # Summed, so that an animal of uncertain species still counts.
        confidences = output.logits[0].float().cpu().softmax(-1)[:, self._classes].sum(-1)
        centers, sizes = output.pred_boxes[0].float().cpu().split(2, dim=-1)
        corners = torch.stack([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
        corners = corners * torch.tensor([width, height])
        boxes = map(DetectedBox, corners, confidences.tolist())
        confident = [box for box in boxes if box.confidence >= MIN_CONFIDENCE]
        return sorted(confident, key=lambda box: -box.area)
